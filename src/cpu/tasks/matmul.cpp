#include <numeric>

#include "cpu/kernels/kernels.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

template <class T>
class Matmul final : public Task {
 public:
  Matmul(const Json& parameters, const Bindings& sizes)
      : shape_(evaluate_at(parameters.at("shape"), sizes)),
        a_strides_(evaluate_at(parameters.at("a_strides"), sizes)),
        b_strides_(evaluate_at(parameters.at("b_strides"), sizes)),
        depth_(parameters.at("depth").get<Expr>().evaluate(sizes)) {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    constexpr int64_t kMostRows = 512;
    const int64_t rows = shape_.end()[-2], columns = shape_.back();
    const int64_t batch =
        std::accumulate(shape_.begin(), shape_.end() - 2, int64_t{1}, std::multiplies());
    Tiling(batch, rows, columns, depth_, kMostRows).for_each([&](const Tile& tile) {
      T* c = static_cast<T*>(operands[2]) + (tile.matrix * rows + tile.row) * columns + tile.column;
      algebra_kernels<T>().product({c, columns},
                                   rows_from(operands[0], a_strides_, tile.matrix, tile.row),
                                   rows_from(operands[1], b_strides_, tile.matrix, tile.column),
                                   tile.rows, tile.columns, depth_);
    });
  }

 private:
  Matrix<const T> rows_from(const void* tensor, const Ints& strides, int64_t matrix,
                            int64_t row) const {
    int64_t offset = row * strides.end()[-2];
    for (size_t axis = shape_.size() - 2; axis-- > 0;) {
      offset += matrix % shape_[axis] * strides[axis];
      matrix /= shape_[axis];
    }
    return {static_cast<const T*>(tensor) + offset, strides.end()[-2], strides.back()};
  }

  Ints shape_, a_strides_, b_strides_;
  int64_t depth_;
};

}  // namespace

std::shared_ptr<const Task> prepare_matmul(const Json& parameters, const Bindings& sizes) {
  return prepare_typed<Matmul>(parameters, sizes);
}

}  // namespace cupola::cpu
