#include "stretto/training/formats/tfevents.hpp"

#include <bit>
#include <cmath>
#include <numeric>

#include <boost/crc.hpp>

#include "stretto/training/formats/json.hpp"
#include "stretto/training/formats/protobuf.hpp"

namespace stretto::detail::inline training::tfevents {
namespace {

using protobuf::Message;

// The numbers of fields, from TensorBoard's event.proto, summary.proto and those they import.
struct EventField {
  static constexpr int wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7;
};
struct ValueField {
  static constexpr int tag = 1, simple_value = 2, histo = 5, tensor = 8, metadata = 9;
};
struct HistogramField {
  static constexpr int min = 1, max = 2, num = 3, sum = 4, sum_squares = 5, bucket_limit = 6,
                       bucket = 7;
};
struct TensorField {
  static constexpr int dtype = 1, string_val = 8;
};
/// Summary.value, SessionLog.status, SummaryMetadata.plugin_data and PluginData.plugin_name.
constexpr int only_field = 1;
constexpr int session_start = 1;
constexpr int string_dtype = 7;

constexpr std::size_t length_bytes = 8;
constexpr std::size_t checksum_bytes = 4;

/// CRC-32C, masked as TFRecord has it.
std::string checksum_of(std::string_view bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return protobuf::bytes_of<std::uint32_t>(std::rotr<std::uint32_t>(crc.checksum(), 15) +
                                           0xa282ead8);
}

std::string record(Moment moment, int field, std::string_view content) {
  const std::string event = Message()
                                .fixed(EventField::wall_time, moment.time)
                                .integer(EventField::step, moment.step)
                                .bytes(field, content);
  const std::string length = protobuf::bytes_of<std::uint64_t>(event.size());
  return length + checksum_of(length) + event + checksum_of(event);
}

std::string summary(Moment moment, std::string_view tag, Message value) {
  value.bytes(ValueField::tag, valid_utf8(tag));
  return record(moment, EventField::summary, Message().bytes(only_field, value));
}

/// Removes that many bytes and their checksum from the front of `file`.
std::optional<std::string_view> take_checked(std::string_view& file, std::uint64_t count) {
  if (file.size() < checksum_bytes || file.size() - checksum_bytes < count) return std::nullopt;
  const std::string_view bytes = file.substr(0, count);
  if (file.substr(count, checksum_bytes) != checksum_of(bytes)) return std::nullopt;
  file.remove_prefix(count + checksum_bytes);
  return bytes;
}

void visit_event(const protobuf::Fields& event, const Visitor& visit) {
  const Moment moment{event.integer(EventField::step),
                      event.fixed<double>(EventField::wall_time).value_or(0)};
  if (event.message(EventField::session_log).integer(only_field) == session_start) {
    visit.opening(moment.step);
  }
  const protobuf::Fields value = event.message(EventField::summary).message(only_field);
  if (const auto number = value.fixed<float>(ValueField::simple_value)) {
    visit.scalar(moment, value.bytes(ValueField::tag), *number);
  }
}

}  // namespace

std::string opening(Moment first) {
  return record({.time = first.time}, EventField::file_version, "brain.Event:2") +
         record(first, EventField::session_log, Message().integer(only_field, session_start));
}

std::string scalar(Moment moment, std::string_view tag, float value) {
  return summary(moment, tag, Message().fixed(ValueField::simple_value, value));
}

std::string histogram(Moment moment, std::string_view tag, const Histogram& values) {
  const auto& [least, greatest, sum, sum_of_squares, counts] = values;
  std::string limits;
  std::string buckets;
  for (std::size_t bin = 0; bin < counts.size(); ++bin) {
    const double share = static_cast<double>(bin + 1) / static_cast<double>(counts.size());
    limits += protobuf::bytes_of(std::lerp(least, greatest, share));
    buckets += protobuf::bytes_of(counts[bin]);
  }
  const Message fields = Message()
                             .fixed(HistogramField::min, least)
                             .fixed(HistogramField::max, greatest)
                             .fixed(HistogramField::num, std::reduce(counts.begin(), counts.end()))
                             .fixed(HistogramField::sum, sum)
                             .fixed(HistogramField::sum_squares, sum_of_squares)
                             .bytes(HistogramField::bucket_limit, limits)
                             .bytes(HistogramField::bucket, buckets);
  return summary(moment, tag, Message().bytes(ValueField::histo, fields));
}

std::string text(Moment moment, std::string_view tag, std::string_view markdown) {
  const Message tensor = Message()
                             .integer(TensorField::dtype, string_dtype)
                             .bytes(TensorField::string_val, valid_utf8(markdown));
  const Message metadata = Message().bytes(only_field, Message().bytes(only_field, "text"));
  return summary(moment, tag,
                 Message().bytes(ValueField::tensor, tensor).bytes(ValueField::metadata, metadata));
}

void read(std::string_view file, const Visitor& visit) {
  while (const auto length = take_checked(file, length_bytes)) {
    const auto event = take_checked(file, protobuf::number_from<std::uint64_t>(*length));
    if (!event) return;
    visit_event(protobuf::Fields(*event), visit);
  }
}

}  // namespace stretto::detail::inline training::tfevents
