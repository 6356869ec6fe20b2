#include <algorithm>
#include <limits>
#include <map>

#include "cpu/kernels/kernels.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

template <class T>
class Routed final : public Task {
 public:
  Routed(const Json& parameters, const Bindings& sizes)
      : rows_(parameters.at("rows").get<Expr>().evaluate(sizes)),
        stack_(evaluate_at(parameters.at("stack"), sizes)),
        strides_(evaluate_at(parameters.at("strides"), sizes)) {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    const auto* ids = static_cast<const int64_t*>(operands[2]);
    T* result = static_cast<T*>(operands[3]);
    std::map<int64_t, Ints> rows_by_expert;
    for (int64_t row = 0; row < rows_; ++row) {
      if (0 <= ids[row] && ids[row] < stack_[0]) {
        rows_by_expert[ids[row]].push_back(row);
      } else {
        std::fill_n(result + row * stack_[1], stack_[1], std::numeric_limits<T>::quiet_NaN());
        *static_cast<int32_t*>(operands[4]) = 1;
      }
    }
    for (const auto& [expert, rows] : rows_by_expert) {
      multiply(static_cast<const T*>(operands[0]),
               static_cast<const T*>(operands[1]) + expert * strides_[0], result, rows);
    }
  }

 private:
  /// The `rows` are brought together, so that the matrix is read once.
  void multiply(const T* input, const T* matrix, T* result, const Ints& rows) const {
    constexpr int64_t kMostRows = 512;
    const int64_t count = std::ssize(rows), columns = stack_[1], depth = stack_[2];
    std::vector<T> left(count * depth), sums(count * columns);
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(input + rows[i] * depth, depth, left.data() + i * depth);
    Tiling(1, count, columns, depth, kMostRows).for_each([&](const Tile& tile) {
      algebra_kernels<T>().product({sums.data() + tile.row * columns + tile.column, columns},
                                   {left.data() + tile.row * depth, depth},
                                   {matrix + tile.column * strides_[1], strides_[1], strides_[2]},
                                   tile.rows, tile.columns, depth);
    });
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(sums.data() + i * columns, columns, result + rows[i] * columns);
  }

  int64_t rows_;
  Ints stack_, strides_;
};

}  // namespace

std::shared_ptr<const Task> prepare_routed(const Json& parameters, const Bindings& sizes) {
  return prepare_typed<Routed>(parameters, sizes);
}

}  // namespace cupola::cpu
