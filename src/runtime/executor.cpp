#include "runtime/executor.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/check.h"
#include "runtime/nvtx.h"

namespace cupola {
namespace {

constexpr size_t kMostEntries = 64;

[[noreturn]] void refuse_index(std::string_view where) {
  fail<InputError>(
      "an index was out of range in {}. Check the ids given to embeddings, and other tensors that "
      "are used as indices.",
      where);
}

}  // namespace

Executor::Executor(std::shared_ptr<const Executable> executable, Stream stream, Allocator allocator,
                   std::unique_ptr<LiveWeights> live)
    : executable_(std::move(executable)),
      stream_(stream),
      allocator_(std::move(allocator)),
      live_(std::move(live)) {}

Executor::Entry& Executor::entry_for(const Bindings& sizes) {
  const auto found =
      std::ranges::find_if(entries_, [&](const Entry& e) { return e.schedule->sizes == sizes; });
  if (found != entries_.end()) {
    entries_.splice(entries_.begin(), entries_, found);
  } else {
    const auto kept = captured_.find(sizes);
    entries_.push_front({kept != captured_.end() ? kept->second : executable_->schedule(sizes)});
    if (entries_.size() > kMostEntries) entries_.pop_back();
  }
  return entries_.front();
}

void Executor::run(const Bindings& sizes, std::span<void* const> arguments) {
  const NvtxRange range("call");
  Device& device = executable_->device();
  device.check_usable();
  check_faults();
  Entry& entry = entry_for(sizes);
  const Schedule& schedule = *entry.schedule;
  const Gate::Pass pass = executable_->admit();
  if (live_) live_->refresh(stream_);

  if (device.is_capturing(stream_)) [[unlikely]] {
    // The caller's graph may replay at any time, so it cannot share our arena.
    const Memory scratch = allocator_(schedule.memory.bytes());
    std::vector<Launch> own = launches(schedule, scratch);
    captured_.try_emplace(sizes, entry.schedule);
    executable_->note_captured();
    launch_each(own, arguments);
    return;
  }

  if (entry.launches.empty()) [[unlikely]]
    place(entry);
  // Sizes are recorded only when they recur, as recording costs more than a direct call. If that
  // fails or comes out in pieces, it is tried again after twice as many calls.
  ++entry.calls;
  const bool is_due = entry.calls > 1 && std::has_single_bit(entry.calls);
  if (is_due && (!entry.recording || entry.recording->is_in_pieces())) [[unlikely]]
    record(entry, arguments);
  if (entry.recording) {
    entry.recording->replay(arguments, stream_);
  } else {
    launch_each(entry.launches, arguments);
  }
  if (device.is_host() && take_fault()) [[unlikely]]
    refuse_index("this call, so its results are meaningless");
}

void Executor::capture(const Bindings& sizes, std::span<void* const> arguments, Stream capturing) {
  const std::shared_ptr<const Schedule>& schedule =
      captured_.try_emplace(sizes, entry_for(sizes).schedule).first->second;
  const Gate::Pass pass = executable_->admit();
  if (live_) live_->refresh(capturing);
  const Memory scratch = allocator_(schedule->memory.bytes());
  std::vector<Launch> own = launches(*schedule, scratch);
  for (Launch& launch : own) launch.patch(arguments);
  executable_->device().record_in_call(own, schedule->variant->waits)->replay(arguments, capturing);
}

void Executor::check_faults() {
  if (take_fault()) [[unlikely]] {
    refuse_index(
        "an earlier call of this engine, whose results are meaningless. This call was not run, and "
        "can be made again");
  }
}

void Executor::keep_own_faults() {
  if (executable_->device().is_host()) return;
  own_fault_ = executable_->device().allocate_flag();
  (void)take_flag(own_fault_);
}

void Executor::record_ahead() {
  Device& device = executable_->device();
  const Plan& plan = executable_->plan();
  const Variant& variant = plan.variant(plan.usual);
  if (!device.gains_by_recording_ahead(variant) || device.is_capturing(stream_)) return;
  Entry& entry = entry_for(plan.usual);
  place(entry);
  // Any aligned address stands in for the caller's tensors until the first call.
  const std::vector<void*> arguments(plan.inputs.size() + plan.outputs.size(), arena_.get());
  for (Launch& launch : entry.launches) launch.patch(arguments);
  try {
    entry.recording = device.record(entry.launches, variant.waits);
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): calls can do without.
  }
}

void Executor::place(Entry& entry) {
  reserve(entry.schedule->memory.bytes());
  entry.launches = launches(*entry.schedule, arena_);
}

void Executor::record(Entry& entry, std::span<void* const> arguments) const {
  for (Launch& launch : entry.launches) launch.patch(arguments);
  try {
    entry.recording =
        executable_->device().record_in_call(entry.launches, entry.schedule->variant->waits);
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
    // Direct launches serve the call. If the device itself is broken, they will say so.
  }
}

void Executor::wait() {
  executable_->device().wait(stream_);
  if (take_fault()) refuse_index("this call, so its results are meaningless");
}

std::vector<Launch> Executor::launches(const Schedule& schedule, const Memory& arena) {
  int32_t* fault =
      executable_->device().is_host() ? &fault_ : reinterpret_cast<int32_t*>(own_fault_.get());
  return executable_->launches(schedule, arena.get(), fault, lent());
}

void Executor::reserve(int64_t bytes) {
  if (bytes <= arena_bytes_) return;
  for (Entry& entry : entries_) {
    entry.launches.clear();
    entry.recording.reset();
    entry.calls = 0;
  }
  arena_.reset();
  arena_bytes_ = 0;
  arena_ = allocator_(bytes);
  arena_bytes_ = bytes;
}

void Executor::launch_each(std::vector<Launch>& launches, std::span<void* const> arguments) const {
  for (Launch& launch : launches) {
    const NvtxRange range(launch.note);
    launch.patch(arguments);
    launch.task->launch(launch.operands, stream_);
  }
}

bool Executor::take_fault() {
  return std::exchange(fault_, 0) != 0 || take_flag(own_fault_) || executable_->take_fault() ||
         (live_ && live_->take_fault());
}

}  // namespace cupola
