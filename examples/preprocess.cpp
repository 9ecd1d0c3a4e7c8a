// Encodes a data set with a frozen model. Ranks share the work, and each result is written once.
//
//   stretto run -n 4 -- preprocess IMAGES OUT
//
// IMAGES is an IDX file of 28 x 28 images, and OUT a folder that every rank sees. OUT/part-K.pt
// gets the codes of images 256 K onwards, for torch.load. The parts do not depend on the number of
// ranks, and each appears whole or not at all. So after a kill, any number of ranks can do what is
// missing.
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include <fmt/format.h>
#include <stretto/stretto.hpp>
#include <torch/torch.h>
#include <unistd.h>

#include "examples/arguments.hpp"
#include "examples/idx.hpp"

namespace {

namespace fs = std::filesystem;
namespace nn = torch::nn;

constexpr std::int64_t part_images = 256;

struct PartDone {
  using Reply = void;
};

// The job's one progress bar. It lives on rank 0, and moves even while that rank computes.
class ProgressBar : public stretto::Actor {
 public:
  using Accepts = stretto::Messages<PartDone>;
  ProgressBar(std::int64_t done, std::int64_t total) : done_(done), total_(total) {}

  void handle(PartDone /*message*/) {
    const std::int64_t filled = 40 * ++done_ / total_;
    if (filled == filled_) return;
    if (on_terminal() && filled_ >= 0) std::cout << "\033[F";  // Draws over the last line.
    std::cout << fmt::format("[{:40}] {} of {} parts\n", std::string(filled, '#'), done_, total_)
              << std::flush;
    filled_ = filled;
  }

 private:
  static bool on_terminal() {
    const char* launcher = std::getenv("STRETTO_TERMINAL");
    return launcher ? launcher == std::string("1") : isatty(STDOUT_FILENO) == 1;
  }

  std::int64_t done_;
  std::int64_t total_;
  std::int64_t filled_ = -1;
};

fs::path part_path(const fs::path& out, std::int64_t part) {
  return out / fmt::format("part-{:05}.pt", part);
}

// A kill leaves at worst a .partial file, which the next run writes over.
void write_whole(const fs::path& path, std::string_view bytes) {
  const fs::path partial = fs::path(path) += ".partial";
  std::ofstream file(partial, std::ios::binary);
  file << bytes;
  file.close();
  if (!file) throw stretto::Error(fmt::format("cannot write {:?}", partial.native()));
  fs::rename(partial, path);
}

// Makes sure that the parts in the folder, if there are any, came from these images.
void claim(const fs::path& out, const torch::Tensor& images) {
  const std::string source =
      fmt::format("version 1: {} images, CRC-32 {:08x}\n", images.size(0),
                  crc32_z(0, images.const_data_ptr<std::uint8_t>(), images.numel()));
  fs::create_directories(out);
  if (!fs::exists(out / "source.txt")) write_whole(out / "source.txt", source);
  std::ifstream file(out / "source.txt");
  if (std::string(std::istreambuf_iterator<char>(file), {}) != source) {
    throw stretto::UsageError(
        fmt::format("{:?} holds the codes of other images: give another folder", out.native()));
  }
}

void preprocess(stretto::World& world, const Arguments& arguments) {
  const torch::Tensor images = read_idx(arguments.word(0), {28, 28});
  const fs::path out = arguments.word(1);
  const std::vector<torch::Tensor> parts = images.split(part_images);

  // Rank 0 alone looks at the folder: a slower rank would also see what the others write now.
  torch::Tensor is_missing = torch::zeros({std::ssize(parts)}, torch::kBool);
  if (world.rank() == 0) {
    claim(out, images);
    for (std::int64_t part = 0; part < std::ssize(parts); ++part) {
      is_missing[part] = !fs::exists(part_path(out, part));
    }
  }
  is_missing = is_missing.to(world.device());
  world.broadcast(is_missing, 0);
  const torch::Tensor missing = is_missing.cpu().nonzero().flatten();
  const std::int64_t done_before = std::ssize(parts) - missing.numel();

  if (world.rank() == 0) world.actors().spawn<ProgressBar>("bar", done_before, std::ssize(parts));
  const auto bar = world.actors().find<ProgressBar>(0, "bar");

  // Its weights come from the seed. For trained ones, call torch::load(encoder, path) here.
  torch::manual_seed(0);
  nn::Sequential encoder(nn::Conv2d(1, 16, 5), nn::ReLU(), nn::MaxPool2d(4), nn::Flatten(),
                         nn::Linear(16 * 6 * 6, 128));
  encoder->to(world.device());
  encoder->eval();
  const torch::NoGradGuard no_grad;

  // One part for each rank in each step.
  const stretto::Sampler sampler(world, missing.numel(),
                                 {.global_batch = world.size(), .shuffle = false});
  auto load = [&](const stretto::Indices& one) {
    const auto part = missing[one.front()].item<std::int64_t>();
    return std::pair(part, parts[part].unsqueeze(1).to(world.device()) / 255.0);
  };
  for (const auto& [part, pixels] : stretto::Loader(sampler.batches(), load)) {
    const std::vector<char> bytes = torch::pickle_save(encoder->forward(pixels).cpu());
    write_whole(part_path(out, part), {bytes.data(), bytes.size()});
    bar.request(PartDone{}, std::chrono::minutes(1)).get();
  }

  world.barrier();  // Past this line, every rank may read every part.
  if (world.rank() != 0) return;
  std::cout << fmt::format("wrote {} parts; {} were there already\n", missing.numel(), done_before)
            << std::flush;
}

}  // namespace

int main(int argc, char** argv) {
  return stretto::run([&](stretto::World& world) {
    preprocess(world, Arguments(argc, argv, 2, 2, "preprocess IMAGES OUT"));
  });
}
