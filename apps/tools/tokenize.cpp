// `stretto tokenize`: finds the model and the files, and leaves the rest to tokenize_text.py, which
// is built in. Only Hugging Face's own library gives a tokenizer's exact tokens.
#include <memory>

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include "apps/cli/commands.hpp"
#include "apps/models/source.hpp"
#include "stretto/runtime/error.hpp"
#include "stretto/runtime/loop/descriptor.hpp"
#include "stretto/training/data/data_files.hpp"

namespace stretto::detail::inline apps {
namespace {

namespace fs = std::filesystem;

constexpr const char* script =
#include "tokenize_text.inc"
    ;

struct Flags {
  std::vector<std::string> text;
  std::string model;
  std::string out;
  std::string python = "python3";
};

// There may be more names than a command line holds. Python inherits the descriptor.
int list_of(const std::vector<fs::path>& files) {
  const int list = memfd_create("files", 0);
  for (const fs::path& file : files) {
    const ReadFile readable(file);
    const auto size = std::ssize(file.native()) + 1;
    if (write(list, file.c_str(), size) != size) fail_to("list", file);
  }
  lseek(list, 0, SEEK_SET);
  return list;
}

int tokenize(const Flags& flags) {
  const fs::path model = find_model_folder(flags.model);
  if (!has_tokenizer(sidecars_in(model))) {
    refuse(flags.model, "has no tokenizer; such a model takes text as it is, a byte as a token");
  }
  if (fs::path(flags.out).extension() != ".npy") refuse(flags.out, "--out must end in .npy");
  if (is_taken(flags.out)) refuse(flags.out, "is there already; choose another name");
  std::vector<std::string> remarks;
  const std::string list =
      std::to_string(list_of(find_files(flags.text, {.preferred = FileKind::text}, remarks)));
  // Without this, a file in the working folder could shadow a Python module.
  setenv("PYTHONSAFEPATH", "1", 1);  // NOLINT(concurrency-mt-unsafe): there is one thread.
  const char* python = flags.python.c_str();
  execlp(python, python, "-c", script, model.c_str(), flags.out.c_str(), list.c_str(), nullptr);
  throw UsageError(fmt::format("cannot run {}: {}; pass --python, one with the package tokenizers",
                               shown(flags.python), last_system_error()));
}

}  // namespace

Action define_tokenize(CLI::App& command) {
  auto flags = std::make_shared<Flags>();
  command
      .add_option(
          "TEXT", flags->text,
          "Files, folders or patterns; a file is a document, as is a .jsonl line's \"text\"")
      ->required()
      ->type_name("");
  command.add_option("--model", flags->model, "As for train; its tokenizer is used")
      ->required()
      ->type_name("DIR");
  command.add_option("--out", flags->out, "A new file of tokens")->required()->type_name("F.npy");
  command.add_option("--python", flags->python, "A Python with the package tokenizers (python3)")
      ->type_name("PROGRAM");
  command.footer("Example: stretto tokenize --model distilbert/distilgpt2 books/ --out books.npy");
  return [flags] { return tokenize(*flags); };
}

}  // namespace stretto::detail::inline apps
