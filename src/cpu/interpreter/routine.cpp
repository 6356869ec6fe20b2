#include "cpu/interpreter/routine.h"

#include <algorithm>

#include "base/check.h"

namespace cupola::cpu {
namespace {

using Kind = Operation::Kind;

class Translator {
 public:
  Translator(const Program& program, const Ints& elements, const Bindings& sizes)
      : program_(program),
        sizes_(sizes),
        routine_{.row_shape = evaluate(program.row_shape, sizes),
                 .rows = extent(program.row).evaluate(sizes),
                 .columns = extent(program.column).evaluate(sizes),
                 .lines = {program.row, program.column, sizes}} {
    for (const auto* dtypes : {&program.inputs, &program.outputs}) {
      for (DType dtype : *dtypes) {
        routine_.tensors.push_back({dtype, elements.at(routine_.tensors.size()), size_of(dtype)});
      }
    }
  }

  Routine finish() && {
    for (const Instruction& instruction : program_.code) values_.push_back(translate(instruction));
    auto tensor = static_cast<int>(program_.inputs.size());
    for (const Store& store : program_.stores) translate(store, tensor++);
    schedule();
    return std::move(routine_);
  }

 private:
  /// When an operation can run: after `stage` sweeps, and once a row or once a column.
  struct Timing {
    int stage = 0;
    bool by_column = false;
  };

  [[nodiscard]] DType dtype(int value) const { return routine_.operations[value].dtype; }
  [[nodiscard]] Kind kind(int value) const { return routine_.operations[value].kind; }

  int add(Operation operation) {
    Timing timing{.by_column = operation.kind == Kind::reduce ||
                               routine_.lines.depends_on_column(operation.position) ||
                               routine_.lines.depends_on_column(operation.guard)};
    for (int operand : operation.operands) {
      timing.stage = std::max(timing.stage, timings_[operand].stage);
      timing.by_column = timing.by_column || timings_[operand].by_column;
    }
    if (timing.by_column) {
      for (int& operand : operation.operands) operand = seen_by_columns(operand);
    }
    if (operation.kind == Kind::reduce) timing = {.stage = timing.stage + 1};
    if (operation.move == nullptr) operation.move = kernels_.load(operation.dtype);
    routine_.operations.push_back(std::move(operation));
    timings_.push_back(timing);
    return static_cast<int>(timings_.size()) - 1;
  }

  int seen_by_columns(int value) {
    if (timings_[value].by_column || kind(value) == Kind::constant) return value;
    if (!spreads_.contains(value)) spreads_[value] = add({Kind::spread, dtype(value), {value}});
    return spreads_[value];
  }

  int constant(Scalar value, DType dtype) {
    Operation operation{Kind::constant, compute_type(dtype)};
    const DType given = std::holds_alternative<double>(value) ? DType::f64 : DType::i64;
    const Loop cast = kernels_.cast(given, operation.dtype);
    std::visit([&](auto scalar) { cast(&operation.bits, &scalar, nullptr, nullptr, 1); }, value);
    const std::pair key(operation.dtype, operation.bits);
    if (!constants_.contains(key)) constants_[key] = add(std::move(operation));
    return constants_[key];
  }
  int zero(DType dtype) { return constant(int64_t{0}, dtype); }

  [[nodiscard]] Loop loop(Op op, DType dtype) const {
    const Loop found = kernels_.apply(op, dtype);
    require(found != nullptr, "the CPU back end has no {} of {}", op, dtype);
    return found;
  }

  int apply(Op op, std::vector<int> operands) {
    const DType given = dtype(operands.back());
    if (op == Op::copy) return operands[0];
    if (op == Op::where && kind(operands[0]) == Kind::inside) {
      return add({.kind = Kind::choose,
                  .dtype = given,
                  .operands = {operands[1], operands[2]},
                  .guard = routine_.operations[operands[0]].guard});
    }
    const DType result = info(op).typing == Typing::predicate ? DType::boolean : given;
    return add({Kind::apply, result, std::move(operands), loop(op, given)});
  }

  int cast(int value, DType to) {
    if (dtype(value) == to) return value;
    return add({Kind::apply, compute_type(to), {value}, kernels_.cast(dtype(value), to)});
  }

  int quantize(int value, DType to) {
    const auto clamped = [&](int x, Scalar low, Scalar high) {
      const int above = apply(Op::max, {x, constant(low, dtype(x))});
      return cast(apply(Op::min, {above, constant(high, dtype(x))}), to);
    };
    if (to == DType::e4m3) return cast(value, to);
    if (to == DType::e5m2) return clamped(value, -57344., 57344.);
    return clamped(apply(Op::round, {value}), identity(Op::max, to), identity(Op::min, to));
  }

  /// Sums floats as doubles, so that the error does not grow with the length of a row.
  int reduce(Op op, int value) {
    const DType held = dtype(value), wide = op == Op::add && is_float(held) ? DType::f64 : held;
    const int start = constant(identity(op, wide), wide);
    return cast(add({Kind::reduce, wide, {cast(value, wide), start}, loop(op, wide)}), held);
  }

  /// Whether `expr` has an index that is bound to a tensor's element, and so is not a line.
  [[nodiscard]] bool follows_data(Expr expr) const {
    return std::ranges::any_of(expr.variables(), [&](Expr v) { return indices_.contains(v); });
  }
  [[nodiscard]] bool follows_data(const std::vector<Expr>& guards) const {
    return std::ranges::any_of(guards, [&](Expr guard) { return follows_data(guard); });
  }

  int index(Expr expr) {
    if (expr.is_constant()) return constant(expr.value(), DType::i64);
    if (!follows_data(expr)) {
      return add({.kind = Kind::line, .dtype = DType::i64, .position = routine_.lines.add(expr)});
    }
    if (!indices_.contains(expr)) indices_[expr] = index_from_data(expr);
    return indices_[expr];
  }

  int index_from_data(Expr expr) {
    const auto fold = [&](Op op, std::span<const Expr> operands) {
      int value = index(operands[0]);
      for (Expr operand : operands.subspan(1)) value = apply(op, {value, index(operand)});
      return value;
    };
    if (expr.kind() == Expr::Kind::sum) {
      const std::vector<Term> terms = expr.terms();
      const auto [coefficient, monomial] =
          *std::ranges::find_if(terms, [&](const Term& t) { return follows_data(t.monomial); });
      const Expr term = monomial * coefficient;
      return term == expr ? fold(Op::mul, Shape{monomial, coefficient})
                          : fold(Op::add, Shape{term, expr - term});
    }
    if (expr.kind() == Expr::Kind::product) return fold(Op::mul, expr.operands());
    if (expr.kind() == Expr::Kind::minimum) return fold(Op::min, expr.operands());
    if (expr.kind() == Expr::Kind::maximum) return fold(Op::max, expr.operands());

    const bool is_quotient = expr.kind() == Expr::Kind::quotient;
    const Expr dividend = expr.operands()[0];
    if (dividend.range().min >= 0) return fold(is_quotient ? Op::div : Op::rem, expr.operands());
    // The scalar ops truncate, where an expression rounds down.
    const int a = index(dividend), by = index(expr.operands()[1]);
    const int remainder = apply(Op::rem, {apply(Op::add, {apply(Op::rem, {a, by}), by}), by});
    return is_quotient ? apply(Op::div, {apply(Op::sub, {a, remainder}), by}) : remainder;
  }

  int inside(const std::vector<Expr>& guards) {
    if (!follows_data(guards)) {
      const int guard = routine_.lines.add_guards(guards);
      return add({.kind = Kind::inside, .dtype = DType::boolean, .guard = guard});
    }
    int least = index(guards[0]);
    for (Expr guard : std::span(guards).subspan(1)) least = apply(Op::min, {least, index(guard)});
    return apply(Op::le, {zero(DType::i64), least});
  }

  /// `value` if the guards hold, else zero.
  int guarded(int value, const std::vector<Expr>& guards) {
    return guards.empty() ? value : apply(Op::where, {inside(guards), value, zero(dtype(value))});
  }

  int load(int tensor, Expr position, const std::vector<Expr>& guards) {
    const DType stored = routine_.tensors[tensor].dtype, held = compute_type(stored);
    // An index with no values simplifies to 0, so this read may have left a loop that never runs.
    if (routine_.tensors[tensor].elements == 0) return zero(held);
    if (follows_data(position) || follows_data(guards)) {
      return guarded(add({.kind = Kind::gather,
                          .dtype = held,
                          .operands = {guarded(index(position), guards)},
                          .loop = kernels_.gather(stored),
                          .tensor = tensor}),
                     guards);
    }
    return add({.kind = Kind::load,
                .dtype = held,
                .operands = guards.empty() ? std::vector<int>{} : std::vector{zero(held)},
                .move = kernels_.load(stored),
                .tensor = tensor,
                .position = routine_.lines.add(position),
                .guard = routine_.lines.add_guards(guards)});
  }

  int bind(Expr bound, int value, const std::vector<Expr>& guards) {
    const int64_t size = extent(bound).evaluate(sizes_);
    const int below_end = apply(Op::min, {value, constant(size - 1, DType::i64)});
    const int clamped = apply(Op::max, {below_end, zero(DType::i64)});
    const int is_outside =
        size == 0 ? constant(int64_t{1}, DType::boolean) : apply(Op::ne, {value, clamped});
    add({.kind = Kind::fault,
         .dtype = DType::boolean,
         .operands = {guarded(is_outside, guards)},
         .tensor = static_cast<int>(routine_.tensors.size())});
    return indices_[bound] = clamped;
  }

  int translate(const Instruction& at) {
    std::vector<int> operands;
    for (int operand : at.operands) operands.push_back(values_[operand]);
    switch (at.kind) {
      case Instruction::Kind::literal: return constant(at.literal, at.dtype);
      case Instruction::Kind::index: return index(at.position);
      case Instruction::Kind::inside: return inside(at.guards);
      case Instruction::Kind::load: return load(at.buffer, at.position, at.guards);
      case Instruction::Kind::reduce: return reduce(at.op, operands[0]);
      case Instruction::Kind::bind: return bind(at.position, operands[0], at.guards);
      case Instruction::Kind::apply: break;
    }
    if (at.op == Op::quantize) return quantize(operands[0], at.dtype);
    return at.op == Op::cast ? cast(operands[0], at.dtype) : apply(at.op, std::move(operands));
  }

  void translate(const Store& store, int tensor) {
    if (routine_.tensors[tensor].elements == 0) return;
    Operation operation{.kind = store.scatter ? Kind::scatter : Kind::store,
                        .dtype = dtype(values_[store.value]),
                        .operands = {values_[store.value]},
                        .move = kernels_.store(routine_.tensors[tensor].dtype),
                        .tensor = tensor};
    if (store.scatter) {
      const auto [combine, condition] = *store.scatter;
      operation.operands.push_back(index(store.position));
      operation.operands.push_back(values_[condition]);
      if (combine != Op::copy) operation.loop = loop(combine, operation.dtype);
      routine_.is_serial = true;
    } else {
      operation.position = routine_.lines.add(store.position);
    }
    add(std::move(operation));
  }

  /// Adds `value` to a sweep, after whatever it needs of the same column.
  void add_to_sweep(int value, std::vector<int>& sweep) const {
    if (std::ranges::find(sweep, value) != sweep.end()) return;
    for (int operand : routine_.operations[value].operands) {
      if (timings_[operand].by_column) add_to_sweep(operand, sweep);
    }
    sweep.push_back(value);
  }

  [[nodiscard]] bool has_effect(int value) const {
    return kind(value) == Kind::store || kind(value) == Kind::scatter || kind(value) == Kind::fault;
  }

  void schedule() {
    const auto count = static_cast<int>(timings_.size());
    std::vector<bool> is_used(count);
    for (int value = count; value-- > 0;) {
      if (!is_used[value] && !has_effect(value)) continue;
      is_used[value] = true;
      for (int operand : routine_.operations[value].operands) is_used[operand] = true;
    }
    for (int value = 0; value < count; ++value) {
      if (!is_used[value]) continue;
      const auto [stage, by_column] = timings_[value];
      if (stage >= std::ssize(routine_.stages)) routine_.stages.resize(stage + 1);
      if (kind(value) == Kind::constant) {
        routine_.constants.push_back(value);
      } else if (kind(value) == Kind::reduce) {
        add_to_sweep(value, routine_.stages[stage - 1].sweep);
      } else if (!by_column) {
        routine_.stages[stage].once.push_back(value);
      } else if (has_effect(value)) {
        add_to_sweep(value, routine_.stages[stage].sweep);
      }
    }
  }

  const LaneKernels& kernels_ = lane_kernels();
  const Program& program_;
  const Bindings& sizes_;
  Routine routine_;
  std::vector<Timing> timings_;  ///< By operation.
  std::vector<int> values_;      ///< By instruction.
  ExprMap<int> indices_;         ///< The bound indices, and expressions of them.
  std::map<int, int> spreads_;
  std::map<std::pair<DType, int64_t>, int> constants_;
};

}  // namespace

Routine translate(const Program& program, const Ints& elements, const Bindings& sizes) {
  return Translator(program, elements, sizes).finish();
}

}  // namespace cupola::cpu
