#include <cmath>

#include "cpu/kernels/kernels.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"
#include "ir/cells.h"

namespace cupola::cpu {
namespace {

template <class T>
class Recurrence final : public Task {
 public:
  Recurrence(const Json& parameters, const Bindings& sizes)
      : cell_(parse_cell(parameters.at("cell").get<std::string>())) {
    const Ints shape = evaluate_at(parameters.at("shape"), sizes);
    steps_ = shape[0], batch_ = shape[1], directions_ = shape[2], width_ = shape[3];
  }

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    const auto tensor = [&](int i) { return static_cast<T*>(operands[i]); };
    const T *given = tensor(0), *weights = tensor(1), *bias = tensor(2), *initial = tensor(3);
    T* result = tensor(4);
    const int64_t columns = cell_.gates * width_, lines = batch_ * directions_;
    const int64_t size = lines * width_;
    T* memory = result + steps_ * size;
    if (cell_.kind == Cell::Kind::lstm) std::copy_n(initial + size, size, memory);

    std::vector<T> recalled(lines * columns);
    const Tiling tiling(directions_, batch_, columns, width_, batch_);
    for (int64_t step = 0; step < steps_; ++step) {
      const auto time = [&](int64_t at, int64_t direction) {
        return direction == 0 ? at : steps_ - 1 - at;
      };
      const auto before = [&](int64_t line) -> const T* {
        const T* all = step == 0 ? initial : result + time(step - 1, line % directions_) * size;
        return all + line * width_;
      };
      tiling.for_each([&](const Tile& tile) {
        const int64_t line = tile.row * directions_ + tile.matrix;
        algebra_kernels<T>().product(
            {&recalled[line * columns + tile.column], directions_ * columns},
            {before(line), directions_ * width_},
            {weights + (tile.matrix * columns + tile.column) * width_, width_}, tile.rows,
            tile.columns, width_);
      });
      parallel_ranges(lines, 10 * columns, [&](int64_t begin, int64_t end) {
        for (int64_t line = begin; line < end; ++line) {
          const int64_t direction = line % directions_, at = time(step, direction) * lines + line;
          T* sums = &recalled[line * columns];
          apply(Op::add, sums, sums, bias + direction * columns, columns);
          advance(given + at * columns, sums, before(line), memory, line, result + at * width_);
        }
      });
    }
  }

 private:
  static void apply(Op op, T* result, const T* a, const T* b, int64_t count) {
    const DType dtype = sizeof(T) == sizeof(float) ? DType::f32 : DType::f64;
    lane_kernels().apply(op, dtype)(result, a, b, nullptr, count);
  }

  /// One line's `output`. `sums` starts as the hidden state's share of the gates.
  void advance(const T* given, T* sums, const T* before, T* memories, int64_t line,
               T* output) const {
    const int64_t n = width_;
    const auto activate = [&](Op op, int64_t gate) {
      T* x = sums + gate * n;
      apply(Op::add, x, x, given + gate * n, n);
      apply(op, x, x, nullptr, n);
      return x;
    };
    if (cell_.kind == Cell::Kind::lstm) {
      const T *admit = activate(Op::sigmoid, 0), *forget = activate(Op::sigmoid, 1);
      const T* update = activate(Op::tanh, 2);
      T* memory = memories + line * n;
      for (int64_t i = 0; i < n; ++i) memory[i] = forget[i] * memory[i] + admit[i] * update[i];
      apply(Op::tanh, output, memory, nullptr, n);
      apply(Op::mul, output, output, activate(Op::sigmoid, 3), n);
    } else if (cell_.kind == Cell::Kind::gru) {
      apply(Op::mul, sums + 2 * n, sums + 2 * n, activate(Op::sigmoid, 0), n);
      const T *keep = activate(Op::sigmoid, 1), *update = activate(Op::tanh, 2);
      for (int64_t i = 0; i < n; ++i) output[i] = update[i] + keep[i] * (before[i] - update[i]);
    } else if (cell_.kind == Cell::Kind::rnn_tanh) {
      std::copy_n(activate(Op::tanh, 0), n, output);
    } else {
      for (int64_t i = 0; i < n; ++i) output[i] = std::max(given[i] + sums[i], T{0});
    }
  }

  const Cell& cell_;
  int64_t steps_, batch_, directions_, width_;
};

}  // namespace

std::shared_ptr<const Task> prepare_recurrence(const Json& parameters, const Bindings& sizes) {
  return prepare_typed<Recurrence>(parameters, sizes);
}

}  // namespace cupola::cpu
