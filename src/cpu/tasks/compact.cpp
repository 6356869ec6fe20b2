#include <algorithm>

#include "cpu/tasks/tasks.h"

namespace cupola::cpu {
namespace {

class Compact final : public Task {
 public:
  explicit Compact(int64_t length) : length_(length) {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    const auto* mask = static_cast<const uint8_t*>(operands[0]);
    auto* result = static_cast<int64_t*>(operands[1]);
    int64_t count = 0;
    for (int64_t i = 0; i < length_; ++i) {
      if (mask[i] != 0) result[++count] = i;
    }
    result[0] = count;
    std::fill(result + 1 + count, result + 1 + length_, 0);
  }

 private:
  int64_t length_;
};

}  // namespace

std::shared_ptr<const Task> prepare_compact(const Json& parameters, const Bindings& sizes) {
  return std::make_shared<Compact>(evaluate_at(parameters.at("shape"), sizes)[0]);
}

}  // namespace cupola::cpu
