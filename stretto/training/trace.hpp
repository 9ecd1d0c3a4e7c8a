// One timeline of all ranks, for Perfetto: what each computed, sent and waited for.
//
//   stretto::Trace trace(world);
//   ...  // a few steps
//   trace.save("trace.json");
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "stretto/tensors/world.hpp"

namespace stretto {

/// Records from its construction until save() or its end. A process has one at a time.
class Trace {
 public:
  /// Puts the program's own work in the trace, for as long as it lives. While no trace records, it
  /// does nothing. Any thread may make one.
  class Span {
   public:
    Span(World world, std::string name);
    ~Span();
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

   private:
    World world_;
    std::string name_;
    TimePoint begin_;
  };

  explicit Trace(const World& world);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Every rank calls it, once. The first rank replaces the file with the newest 200,000 spans, and
  /// throws if it cannot.
  void save(const std::filesystem::path& file);

 private:
  /// Empty once it is saved.
  std::optional<World> world_;
};

}  // namespace stretto
