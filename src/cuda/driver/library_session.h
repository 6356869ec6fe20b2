#pragma once

// What the run-time sides of cuBLASLt and cuDNN have in common.

#include "cuda/driver/gpu.h"

namespace cupola::cuda {

/// A library's state on one GPU, such as its handle. It is made on first use and never destroyed,
/// as the library may have shut down by the time that destructors run.
template <class State>
class PerGpu {
 public:
  /// Sole use of the state for a scope, with the GPU's context current.
  class Session {
   public:
    explicit Session(PerGpu& owner) : scope_(owner.context_), lock_(owner.mutex_), owner_(owner) {}
    State* operator->() const { return &owner_.state_; }

   private:
    ContextScope scope_;
    std::lock_guard<std::mutex> lock_;
    PerGpu& owner_;
  };

  static PerGpu& of(const Gpu& gpu) {
    static std::mutex mutex;
    static auto& all = *new std::map<int, PerGpu>;
    const ContextScope scope(gpu.context());
    const std::lock_guard lock(mutex);
    return all.try_emplace(gpu.ordinal(), gpu.context()).first->second;
  }

  explicit PerGpu(CUcontext context) : context_(context) {}

 private:
  CUcontext context_;
  std::mutex mutex_;
  State state_;
};

/// For a result with no elements, which the libraries refuse.
class EmptyTask final : public Task {
 public:
  void launch(std::span<void* const> /*operands*/, Stream /*stream*/) const override {}
};

}  // namespace cupola::cuda
