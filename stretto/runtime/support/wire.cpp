#include "stretto/runtime/wire.hpp"

#include "stretto/runtime/error.hpp"

namespace stretto::wire {

void Writer::attach(const Buffer& buffer) {
  size_ += buffer.bytes;
  if (!packet_) return;
  if (buffer.kind != MemoryKind::host) {
    throw UsageError("a message to another rank holds device memory: copy it to the host first");
  }
  packet_->buffers.push_back(buffer);
}

void Reader::refuse(const char* what) { throw Error(std::string("a damaged message has ") + what); }

void Reader::expect_end() const {
  expect(position_ == packet_.bytes.size() && next_buffer_ == packet_.buffers.size(),
         "more data than its type holds");
}

std::size_t Reader::read_count(std::size_t item_bytes) {
  const auto count = read<std::uint64_t>();
  expect(count <= (packet_.bytes.size() - position_) / item_bytes, "a length past its end");
  return count;
}

Buffer Reader::detach() {
  expect(next_buffer_ < packet_.buffers.size(), "too few buffers");
  return packet_.buffers[next_buffer_++];
}

void Codec<Buffer>::write(Writer& out, const Buffer& value) {
  out.write<std::uint64_t>(value.bytes);
  out.attach(value);
}

Buffer Codec<Buffer>::read(Reader& in) {
  const auto bytes = in.read<std::uint64_t>();
  Buffer buffer = in.detach();
  Reader::expect(buffer.bytes == bytes, "a buffer of the wrong size");
  return buffer;
}

void Codec<std::string>::write(Writer& out, const std::string& value) {
  out.write<std::uint64_t>(value.size());
  out.write_bytes(value.data(), value.size());
}

std::string Codec<std::string>::read(Reader& in) {
  std::string value(in.read_count(), '\0');
  in.read_bytes(value.data(), value.size());
  return value;
}

}  // namespace stretto::wire
