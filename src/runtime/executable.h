#pragma once

#include "runtime/device.h"
#include "runtime/gate.h"
#include "runtime/memory_plan.h"

namespace cupola {

/// A plan with its sizes bound. It has no arena, so contexts can share it.
struct Schedule {
  Bindings sizes;
  const Variant* variant;
  MemoryPlan memory;
  std::vector<std::shared_ptr<const Task>> tasks;  ///< One a step.
};

/// A plan on its device, with its weights in place. Threads share it.
class Executable {
 public:
  /// A stored tensor's bytes, in host or device memory.
  using Stored = std::function<std::string_view(const std::string& name)>;

  Executable(Plan plan, Binaries binaries, Device& device, const Stored& stored);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] Device& device() const { return device_; }

  [[nodiscard]] std::shared_ptr<const Schedule> schedule(const Bindings& sizes) const;
  /// The caller's tensors are still to be patched in. `fault` stands in for the shared flag.
  [[nodiscard]] std::vector<Launch> launches(const Schedule& schedule, std::byte* arena,
                                             int32_t* fault = nullptr) const;

  /// Whether a step has met an index out of range since this was last asked.
  [[nodiscard]] bool take_fault() const;

  /// A call holds this while it queues its work.
  [[nodiscard]] Gate::Pass admit() const { return gate_.enter(); }
  /// Waits for the calls in flight, then writes new weights over the old, where recorded graphs
  /// find them too. If it runs out of memory, nothing has changed.
  void replace_weights(const Stored& stored);

 private:
  [[nodiscard]] std::shared_ptr<const Task> prepare(const Step& step, const Bindings& sizes) const;

  Plan plan_;
  Binaries binaries_;
  Device& device_;
  std::shared_ptr<const Schedule> usual_;  ///< Also keeps the code loaded.
  mutable Gate gate_;
  Memory fault_;
  Ints weight_offsets_;
  Memory weights_;  ///< Last, so that it is released first: that waits for calls in flight.
};

/// The device memory that a plan's weights take.
int64_t weight_bytes(const Plan& plan);

}  // namespace cupola
