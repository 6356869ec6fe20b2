#pragma once

#include "cuda/driver/gpu.h"
#include "cuda/driver/tensor_map.h"

namespace cupola::cuda {

/// A launch of a kernel whose code the engine holds: the step kind "cuda.kernel".
class KernelTask final : public Task {
 public:
  /// What a launch's parameters point into, besides the operands.
  struct Arguments {
    std::vector<void*> table;
    std::vector<CUtensorMap> maps;
    std::vector<void*> mapped;  ///< The address that each map was encoded for.
  };

  KernelTask(Gpu& gpu, const Step& step, std::string_view cubin, const Bindings& sizes);

  void launch(std::span<void* const> operands, Stream stream) const override;

  [[nodiscard]] bool is_empty() const;
  [[nodiscard]] bool is_cooperative() const { return is_cooperative_; }
  /// Whether it keeps the rules of programmatic dependent launch, towards both of its neighbours.
  [[nodiscard]] bool may_overlap() const { return may_overlap_; }
  /// Which of its blocks must run at the same time: those of a cluster, or all.
  [[nodiscard]] std::optional<CUlaunchAttribute> grouping() const;
  /// The launch as a graph's node. It points at `operands`, through `arguments`.
  [[nodiscard]] CUDA_KERNEL_NODE_PARAMS node(std::span<void* const> operands,
                                             Arguments& arguments) const;
  /// Brings a node's tensor maps up to date with operands that have moved.
  void follow(std::span<void* const> operands, Arguments& arguments) const;

 private:
  struct Module;

  static std::shared_ptr<const Module> load(Gpu& gpu, std::string_view cubin,
                                            const std::string& entry, unsigned shared_bytes,
                                            bool prefers_cache);
  [[nodiscard]] int clusters_at_once(const Gpu& gpu) const;

  /// Those before the tensor maps: a scalar's bits, of which the kernel takes as many low bytes as
  /// it needs, or nothing for the next operand.
  std::vector<std::optional<int64_t>> arguments_;
  Ints grid_;
  std::vector<MapEncoder> maps_;
  unsigned threads_, shared_bytes_, cluster_;
  bool is_cooperative_, may_overlap_;
  std::shared_ptr<const Module> module_;
};

}  // namespace cupola::cuda
