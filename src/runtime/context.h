#pragma once

#include <list>

#include "runtime/executable.h"

namespace cupola {

/// What calls on one stream share: an arena, and a recording for each recent set of sizes.
/// One thread at a time may use it.
class Context {
 public:
  /// Gives memory for use on the context's stream, which must stay valid after its release until
  /// the work queued there by then is done. PyTorch's allocator does that.
  using Allocator = std::function<Memory(int64_t bytes)>;

  Context(std::shared_ptr<const Executable> executable, Stream stream, Allocator allocator);

  /// Queues a call without waiting for it. `arguments` are the inputs, then the outputs.
  /// Throws InputError if this call or an earlier one is known to have met an index out of range.
  void run(const Bindings& sizes, std::span<void* const> arguments);

 private:
  struct Entry {
    std::shared_ptr<const Schedule> schedule;
    std::vector<Launch> launches;  ///< Empty until the first call in the present arena.
    std::unique_ptr<Recording> recording;
  };

  Entry& entry_for(const Bindings& sizes);
  void reserve(int64_t bytes);
  void launch_each(std::vector<Launch>& launches, std::span<void* const> arguments) const;
  void check_fault(std::string_view call) const;

  std::shared_ptr<const Executable> executable_;
  Stream stream_;
  Allocator allocator_;
  Memory arena_;
  int64_t arena_bytes_ = 0;
  std::list<Entry> entries_;  ///< The most recently used first.
};

}  // namespace cupola
