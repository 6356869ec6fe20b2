#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

template <class T>
class Sort final : public Task {
 public:
  Sort(const Json& parameters, const Bindings& sizes)
      : shape_(evaluate_at(parameters.at("shape"), sizes)),
        is_descending_(parameters.at("descending")) {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    constexpr int64_t kCyclesAnElement = 100;
    const int64_t length = shape_[1];
    parallel_ranges(shape_[0], kCyclesAnElement * length, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* keys = static_cast<const T*>(operands[0]) + row * length;
        int64_t* order = static_cast<int64_t*>(operands[1]) + row * length;
        std::iota(order, order + length, 0);
        std::stable_sort(order, order + length, [&](int64_t a, int64_t b) {
          return is_descending_ ? is_below(keys[b], keys[a]) : is_below(keys[a], keys[b]);
        });
      }
    });
  }

 private:
  static bool is_below(T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); }

  Ints shape_;
  bool is_descending_;
};

}  // namespace

std::shared_ptr<const Task> prepare_sort(const Json& parameters, const Bindings& sizes) {
  if (parameters.at("dtype").get<DType>() == DType::i64) {
    return std::make_shared<Sort<int64_t>>(parameters, sizes);
  }
  return prepare_typed<Sort>(parameters, sizes);
}

}  // namespace cupola::cpu
