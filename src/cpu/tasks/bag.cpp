#include <algorithm>
#include <atomic>
#include <cmath>

#include "base/half.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

template <class T>
class Bag final : public Task {
 public:
  Bag(const Json& parameters, const Bindings& sizes)
      : table_(evaluate_at(parameters.at("table"), sizes)),
        output_(evaluate_at(parameters.at("output"), sizes)),
        ids_(parameters.at("ids").get<Expr>().evaluate(sizes)),
        offsets_(parameters.at("offsets").get<Expr>().evaluate(sizes)),
        skipped_(parameters.at("skipped").get<Expr>().evaluate(sizes)),
        is_mean_(parameters.at("mode") == "mean"),
        is_max_(parameters.at("mode") == "max") {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    const int64_t bags = output_[0], width = table_[1];
    const int64_t cycles = (ids_ / std::max<int64_t>(bags, 1) + 1) * width;
    parallel_ranges(bags, cycles, [&](int64_t begin, int64_t end) {
      const std::span<F> columns(thread_scratch<F>(width), width);
      for (int64_t bag = begin; bag < end; ++bag) {
        if (!reduce(operands, bag, columns)) {
          std::ranges::fill(columns, NAN);
          std::atomic_ref(*static_cast<int32_t*>(operands[4])).store(1, std::memory_order_relaxed);
        }
        std::ranges::transform(columns, static_cast<T*>(operands[3]) + bag * output_[1],
                               [](F x) { return T(x); });
      }
    });
  }

 private:
  using F = Held<T>;

  /// False if an offset or an id is out of range.
  bool reduce(std::span<void* const> operands, int64_t bag, std::span<F> columns) const {
    const auto* ids = static_cast<const int64_t*>(operands[1]);
    const auto* offsets = static_cast<const int64_t*>(operands[2]);
    const T* weights = operands.size() > 5 ? static_cast<const T*>(operands[5]) : nullptr;
    const int64_t begin = offsets[bag], end = bag + 1 < offsets_ ? offsets[bag + 1] : ids_;
    if (begin < 0 || begin > end || end > ids_ || (bag == 0 && begin != 0)) return false;
    std::ranges::fill(columns, 0);
    int64_t rows = 0;
    for (int64_t at = begin; at < end; ++at) {
      if (ids[at] < 0 || ids[at] >= table_[0]) return false;
      if (ids[at] == skipped_) continue;
      const T* row = static_cast<const T*>(operands[0]) + ids[at] * table_[1];
      const F weight = weights ? F(weights[at]) : 1;
      for (size_t i = 0; i < columns.size(); ++i) {
        const F x(row[i]);
        columns[i] = !is_max_ ? columns[i] + weight * x : rows == 0 ? x : std::max(columns[i], x);
      }
      ++rows;
    }
    if (!is_mean_ || rows == 0) return true;
    for (F& sum : columns) sum /= static_cast<F>(rows);
    return true;
  }

  Ints table_, output_;
  int64_t ids_, offsets_, skipped_;
  bool is_mean_, is_max_;
};

}  // namespace

std::shared_ptr<const Task> prepare_bag(const Json& parameters, const Bindings& sizes) {
  switch (parameters.at("dtype").get<DType>()) {
    case DType::f16: return std::make_shared<Bag<Float16>>(parameters, sizes);
    case DType::bf16: return std::make_shared<Bag<BFloat16>>(parameters, sizes);
    default: return prepare_typed<Bag>(parameters, sizes);
  }
}

}  // namespace cupola::cpu
