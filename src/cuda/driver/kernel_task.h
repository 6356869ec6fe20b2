#pragma once

#include "cuda/driver/gpu.h"

namespace cupola::cuda {

/// A launch of one of our own kernels: the step kind "cuda.kernel".
class KernelTask final : public Task {
 public:
  KernelTask(Gpu& gpu, const Step& step, std::string_view cubin, const Bindings& sizes);

  void launch(std::span<void* const> operands, Stream stream) const override;
  /// Lets the kernel start while the one before it, which there must be, still runs.
  void launch_overlapped(std::span<void* const> operands, Stream stream) const;

  [[nodiscard]] bool is_empty() const;
  /// The launch as a graph's node. It points at `operands`, through `table`.
  [[nodiscard]] CUDA_KERNEL_NODE_PARAMS node(std::span<void* const> operands,
                                             std::vector<void*>& table) const;

 private:
  struct Module;

  static std::shared_ptr<const Module> load(Gpu& gpu, std::string_view cubin,
                                            unsigned shared_bytes);
  [[nodiscard]] std::vector<void*> argument_table(std::span<void* const> operands) const;
  void launch(std::span<void* const> operands, Stream stream, bool overlapped) const;

  Ints sizes_, grid_;
  unsigned threads_, shared_bytes_, cluster_;
  std::shared_ptr<const Module> module_;
};

}  // namespace cupola::cuda
