#include "cuda/driver/library_loop.h"

#include <bit>

#include "base/check.h"
#include "cuda/driver/cublaslt.h"
#include "cuda/driver/kernel_task.h"

namespace cupola::cuda {
namespace {

constexpr size_t kProductOperands = 3;

class LoopTask final : public Task {
 public:
  LoopTask(Gpu& gpu, const LibraryLoop& loop, std::string_view cubin, const Bindings& sizes)
      : count_(loop.count.evaluate(sizes)),
        product_(prepare_cublaslt(gpu, {CublasLtCall::kKind, loop.product, {}}, sizes)),
        kernel_(gpu, {"cuda.kernel", loop.kernel, {}}, cubin, sizes) {}

  void launch(std::span<void* const> operands, Stream stream) const override {
    std::vector<void*> arguments(operands.begin(), operands.end());
    arguments.emplace_back();
    for (int64_t round = -1; round < count_; ++round) {
      if (round >= 0) product_->launch(operands.first(kProductOperands), stream);
      arguments.back() = std::bit_cast<void*>(round);
      kernel_.launch(arguments, stream);
    }
  }

 private:
  int64_t count_;
  std::shared_ptr<const Task> product_;
  KernelTask kernel_;
};

}  // namespace

std::shared_ptr<const Task> prepare_loop(Device& device, const Step& step, std::string_view cubin,
                                         const Bindings& sizes) {
  const auto loop = step.parameters.get<LibraryLoop>();
  const CublasLtCall& product = loop.product;
  require<EngineFileError>(step.operands.size() >= kProductOperands && !product.bias &&
                               !product.residual && product.choice.workspace == 0,
                           "a loop's product lacks an operand");
  return std::make_shared<LoopTask>(static_cast<Gpu&>(device), loop, cubin, sizes);
}

}  // namespace cupola::cuda
