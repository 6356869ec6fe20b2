#pragma once

#include "runtime/device.h"
#include "runtime/memory_plan.h"

namespace cupola {

/// A plan with its sizes bound. It has no arena, so contexts can share it.
struct Schedule {
  Bindings sizes;
  const Variant* variant;
  MemoryPlan memory;
  std::vector<std::shared_ptr<const Task>> tasks;  ///< One a step.
};

/// A plan on its device, with its weights in place. It does not change, so threads share it.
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
  /// The caller's tensors are still to be patched in.
  [[nodiscard]] std::vector<Launch> launches(const Schedule& schedule, std::byte* arena) const;

  /// Whether a step has met an index out of range since this was last asked.
  [[nodiscard]] bool take_fault() const;

 private:
  [[nodiscard]] std::shared_ptr<const Task> prepare(const Step& step, const Bindings& sizes) const;
  void load_weights(const Stored& stored);

  Plan plan_;
  Binaries binaries_;
  Device& device_;
  std::shared_ptr<const Schedule> usual_;  ///< Also keeps the code loaded.
  Memory fault_;
  Ints weight_offsets_;
  Memory weights_;  ///< Last, so that it is released first: that waits for calls in flight.
};

/// The device memory that a plan's weights take.
int64_t weight_bytes(const Plan& plan);

}  // namespace cupola
