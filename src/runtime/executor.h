#pragma once

#include <list>

#include "runtime/live_weights.h"

namespace cupola {

/// What calls on one stream share: an arena, and a recording for each recent set of sizes.
/// One thread at a time may use it.
class Executor {
 public:
  /// Gives memory for use on the executor's stream, which must stay valid after its release until
  /// the work queued there by then is done. PyTorch's allocator does that.
  using Allocator = std::function<Memory(int64_t bytes)>;

  Executor(std::shared_ptr<const Executable> executable, Stream stream, Allocator allocator,
           std::unique_ptr<LiveWeights> live = {});

  /// Queues a call without waiting for it. `arguments` are the inputs, then the outputs.
  /// Throws InputError for an index out of range: on the CPU this call's, and on a GPU that of an
  /// earlier call, in which case this one is not queued.
  void run(const Bindings& sizes, std::span<void* const> arguments);
  /// Adds a call to the graph that is being captured on `capturing`, with its overlap and its
  /// branches. That graph may be replayed only on this executor's stream, and while it lives.
  void capture(const Bindings& sizes, std::span<void* const> arguments, Stream capturing);
  /// Throws InputError if an earlier call has met an index out of range.
  void check_faults();
  /// Before the first call: on a GPU, executors otherwise learn of each other's bad indices.
  void keep_own_faults();
  /// Records the usual sizes now, if a call could record them only in pieces.
  void record_ahead();
  /// Waits for the calls so far, and throws InputError if one met an index out of range.
  void wait();
  /// For Executable::launches(): where its live weights are, if it has any.
  [[nodiscard]] std::span<std::byte* const> lent() const {
    return live_ ? live_->addresses() : std::span<std::byte* const>();
  }

 private:
  struct Entry {
    std::shared_ptr<const Schedule> schedule;
    std::vector<Launch> launches;  ///< Empty until the first call in the present arena.
    std::unique_ptr<Recording> recording;
    uint64_t calls = 0;  ///< In the present arena.
  };

  Entry& entry_for(const Bindings& sizes);
  std::vector<Launch> launches(const Schedule& schedule, const Memory& arena);
  bool take_fault();
  void place(Entry& entry);
  void record(Entry& entry, std::span<void* const> arguments) const;
  void reserve(int64_t bytes);
  void launch_each(std::vector<Launch>& launches, std::span<void* const> arguments) const;

  std::shared_ptr<const Executable> executable_;
  Stream stream_;
  Allocator allocator_;
  std::unique_ptr<LiveWeights> live_;
  Memory own_fault_;  ///< Null unless it stands in for the executable's flag.
  Memory arena_;
  int64_t arena_bytes_ = 0;
  std::list<Entry> entries_;  ///< The most recently used first.
  /// The caller's graphs run their code, and may replay at any time.
  std::map<Bindings, std::shared_ptr<const Schedule>> captured_;
  /// On the CPU a call is over when it returns, so it has a flag that no other thread can take.
  int32_t fault_ = 0;
};

}  // namespace cupola
