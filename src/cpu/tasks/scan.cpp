#include "cpu/kernels/kernels.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

/// Takes neighbouring lines as lanes. As in PyTorch, floats run as doubles.
class Scan final : public Task {
 public:
  Scan(const Json& parameters, const Bindings& sizes)
      : dtype_(parameters.at("dtype")), shape_(evaluate_at(parameters.at("shape"), sizes)) {
    const LaneKernels& kernels = lane_kernels();
    const DType held = compute_type(dtype_), running = is_float(dtype_) ? DType::f64 : dtype_;
    running_bytes_ = size_of(running);
    load_ = kernels.load(dtype_);
    widen_ = kernels.cast(held, running);
    combine_ = kernels.apply(parse_op(parameters.at("combine").get<std::string>()), running);
    narrow_ = kernels.cast(running, held);
    store_ = kernels.store(dtype_);
  }

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    const int64_t length = shape_[1], lines = shape_[2], size = length * lines;
    parallel_ranges(shape_[0], 4 * size, [&](int64_t begin, int64_t end) {
      auto* held = reinterpret_cast<std::byte*>(thread_scratch<double>(2 * size));
      std::byte* running = held + size * sizeof(double);
      const int64_t step = lines * running_bytes_;
      for (int64_t outer = begin; outer < end; ++outer) {
        const int64_t offset = outer * size * size_of(dtype_);
        load_(held, static_cast<const std::byte*>(operands[0]) + offset, 1, size);
        widen_(running, held, nullptr, nullptr, size);
        for (int64_t i = 1; i < length; ++i) {
          std::byte* next = running + i * step;
          combine_(next, next - step, next, nullptr, lines);
        }
        narrow_(held, running, nullptr, nullptr, size);
        store_(static_cast<std::byte*>(operands[1]) + offset, held, 1, size);
      }
    });
  }

 private:
  DType dtype_;
  Ints shape_;
  int64_t running_bytes_;
  Move load_, store_;
  Loop widen_, combine_, narrow_;
};

}  // namespace

std::shared_ptr<const Task> prepare_scan(const Json& parameters, const Bindings& sizes) {
  return std::make_shared<Scan>(parameters, sizes);
}

}  // namespace cupola::cpu
