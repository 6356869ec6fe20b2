#include "cpu/interpreter/interpreter.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/check.h"

namespace cupola::cpu {
namespace {

using Kind = Operation::Kind;

void check_reach(const Tensor& tensor, int64_t low, int64_t high) {
  require(low >= 0 && high < tensor.elements,
          "a program reaches elements {} to {} of a tensor of {}", low, high, tensor.elements);
}

}  // namespace

Interpreter::Interpreter(const Routine& routine, Traversal traversal,
                         std::span<void* const> tensors)
    : routine_(routine), traversal_(traversal), tensors_(tensors), lines_(routine.lines.initial()) {
  constexpr int64_t kCacheLine = 64;
  const auto array_bytes = [&](const Operation& operation) {
    return (traversal.width * size_of(operation.dtype) / kCacheLine + 1) * kCacheLine;
  };
  int64_t bytes = kCacheLine;
  for (const Operation& operation : routine.operations) bytes += array_bytes(operation);
  memory_.resize(bytes);
  std::byte* next = memory_.data() + -reinterpret_cast<uintptr_t>(memory_.data()) % kCacheLine;
  for (const Operation& operation : routine.operations) {
    arrays_.push_back(next);
    next += array_bytes(operation);
  }
  results_.assign(arrays_.begin(), arrays_.end());
  for (int value : routine.constants) execute(value, traversal.width);
}

void Interpreter::run(Strip strip) {
  for (int64_t done = 0, rows = 0; done < strip.lanes; done += rows) {
    lines_[LineCode::kRow] = {strip.first + done * traversal_.row_step, traversal_.row_step};
    rows = routine_.lines.enter_row(lines_, strip.lanes - done);
    for (const Stage& stage : routine_.stages) {
      for (int value : stage.once) execute(value, rows);
      if (!stage.sweep.empty()) rows = sweep(stage.sweep, rows);
    }
  }
}

int64_t Interpreter::sweep(const std::vector<int>& operations, int64_t rows) {
  for (int value : operations) start_reduction(value);
  const bool along_columns = traversal_.is_along_columns();
  for (int64_t column = 0; column < routine_.columns;) {
    lines_[LineCode::kColumn] = {column, along_columns ? 1 : 0};
    const int64_t lanes = routine_.lines.enter_column(
        lines_, along_columns ? std::min(traversal_.width, routine_.columns - column) : rows);
    for (int value : operations) execute(value, lanes);
    column += along_columns ? lanes : 1;
    // The rows that this column dropped start again in the next run.
    if (!along_columns) rows = lanes;
  }
  if (along_columns) {
    for (int value : operations) finish_reduction(value);
  }
  return rows;
}

void Interpreter::start_reduction(int value) {
  const Operation& operation = routine_.operations[value];
  if (operation.kind != Kind::reduce) return;
  operation.move(arrays_[value], results_[operation.operands[1]], 0, traversal_.width);
}

/// Combines the lanes' partial results into the first, by halves.
void Interpreter::finish_reduction(int value) {
  const Operation& operation = routine_.operations[value];
  if (operation.kind != Kind::reduce) return;
  std::byte* partial = arrays_[value];
  const int64_t bytes = size_of(operation.dtype);
  for (int64_t left = traversal_.width; left > 1; left -= left / 2) {
    operation.loop(partial, partial, partial + (left - left / 2) * bytes, nullptr, left / 2);
  }
}

void* Interpreter::address(const Operation& access, Line position, int64_t lanes) const {
  const Tensor& tensor = routine_.tensors[access.tensor];
  const auto [first, step] = position;
  const int64_t last = first + step * (lanes - 1);
  check_reach(tensor, std::min(first, last), std::max(first, last));
  return static_cast<std::byte*>(tensors_[access.tensor]) + first * tensor.element_bytes;
}

void Interpreter::scatter(int value, int64_t lanes) {
  const Operation& operation = routine_.operations[value];
  const auto* updates = static_cast<const std::byte*>(results_[operation.operands[0]]);
  const auto* positions = static_cast<const int64_t*>(results_[operation.operands[1]]);
  const auto* is_wanted = static_cast<const bool*>(results_[operation.operands[2]]);
  const Move load = lane_kernels().load(routine_.tensors[operation.tensor].dtype);
  const int64_t bytes = size_of(operation.dtype);
  void* own = arrays_[value];
  // Lanes that go to adjacent elements move together.
  for (int64_t first = 0, end = 1; first < lanes; first = end++) {
    if (!is_wanted[first]) continue;
    while (end < lanes && is_wanted[end] && positions[end] == positions[end - 1] + 1) ++end;
    const int64_t run = end - first;
    void* to = address(operation, {positions[first], 1}, run);
    const void* from = updates + first * bytes;
    if (operation.loop) {
      load(own, to, 1, run);
      operation.loop(own, own, from, nullptr, run);
      from = own;
    }
    operation.move(to, from, 1, run);
  }
}

void Interpreter::execute(int value, int64_t lanes) {
  const Operation& operation = routine_.operations[value];
  const auto operand = [&](size_t i) { return results_[operation.operands[i]]; };
  const Line position = lines_[operation.position];
  const bool is_inside = lines_[operation.guard].first == 0;
  void* own = arrays_[value];
  const void*& result = results_[value];

  switch (operation.kind) {
    case Kind::constant: operation.move(own, &operation.bits, 0, lanes); break;
    case Kind::line:
      for (int64_t i = 0; i < lanes; ++i) {
        static_cast<int64_t*>(own)[i] = position.first + position.step * i;
      }
      break;
    case Kind::inside: operation.move(own, &is_inside, 0, lanes); break;
    case Kind::choose: result = operand(is_inside ? 0 : 1); break;
    case Kind::load:
      if (!is_inside) {
        result = operand(0);
      } else if (position.step == 1 &&
                 routine_.tensors[operation.tensor].dtype == operation.dtype) {
        result = address(operation, position, lanes);
      } else {
        operation.move(own, address(operation, position, lanes), position.step, lanes);
        result = own;
      }
      break;
    case Kind::gather: {
      const auto [low, high] =
          std::ranges::minmax(std::span(static_cast<const int64_t*>(operand(0)), lanes));
      check_reach(routine_.tensors[operation.tensor], low, high);
      operation.loop(own, tensors_[operation.tensor], operand(0), nullptr, lanes);
      break;
    }
    case Kind::apply: {
      // An op with fewer operands is given its last one again, and ignores it.
      const size_t last = operation.operands.size() - 1;
      operation.loop(own, operand(0), operand(std::min<size_t>(1, last)), operand(last), lanes);
      break;
    }
    case Kind::spread:
      if (traversal_.is_along_columns()) {
        operation.move(own, operand(0), 0, traversal_.width);
      } else {
        result = operand(0);
      }
      break;
    case Kind::reduce: operation.loop(own, own, operand(0), nullptr, lanes); break;
    case Kind::store:
      operation.move(address(operation, position, lanes), operand(0), position.step, lanes);
      break;
    case Kind::scatter: scatter(value, lanes); break;
    case Kind::fault:
      if (std::memchr(operand(0), 1, lanes) != nullptr) {
        std::atomic_ref(*static_cast<int32_t*>(tensors_[operation.tensor])) = 1;
      }
      break;
  }
}

}  // namespace cupola::cpu
