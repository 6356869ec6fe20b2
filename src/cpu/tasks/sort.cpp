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

/// It probes what eager probes, which matters in a row that has a NaN.
template <class T>
class Search final : public Task {
 public:
  Search(const Json& parameters, const Bindings& sizes)
      : shape_(evaluate_at(parameters.at("shape"), sizes)), is_right_(parameters.at("right")) {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    constexpr int64_t kCyclesAValue = 50;
    const int64_t length = shape_[1], each = shape_[2];
    parallel_ranges(shape_[0] * each, kCyclesAValue, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const T* row = static_cast<const T*>(operands[0]) + i / each * length;
        const T value = static_cast<const T*>(operands[1])[i];
        int64_t low = 0;
        for (int64_t high = length; low < high;) {
          const int64_t middle = low + (high - low) / 2;
          const bool stays = is_right_ ? row[middle] > value : row[middle] >= value;
          stays ? high = middle : low = middle + 1;
        }
        static_cast<int64_t*>(operands[2])[i] = low;
      }
    });
  }

 private:
  Ints shape_;
  bool is_right_;
};

template <template <class> class Typed>
std::shared_ptr<const Task> prepare_for_keys(const Json& parameters, const Bindings& sizes) {
  if (parameters.at("dtype").get<DType>() == DType::i64) {
    return std::make_shared<Typed<int64_t>>(parameters, sizes);
  }
  return prepare_typed<Typed>(parameters, sizes);
}

}  // namespace

std::shared_ptr<const Task> prepare_sort(const Json& parameters, const Bindings& sizes) {
  return prepare_for_keys<Sort>(parameters, sizes);
}

std::shared_ptr<const Task> prepare_search(const Json& parameters, const Bindings& sizes) {
  return prepare_for_keys<Search>(parameters, sizes);
}

}  // namespace cupola::cpu
