#include "cpu/interpreter/lines.h"

#include <algorithm>

#include "base/check.h"

namespace cupola::cpu {
namespace {

/// Whether `a` is negative. Drops the lanes from where that changes.
bool is_negative(Line a, int64_t& lanes) {
  const bool negative = a.first < 0;
  if (negative != (a.first + a.step * (lanes - 1) < 0)) {
    lanes = (negative ? (-a.first - 1) / a.step : a.first / -a.step) + 1;
  }
  return negative;
}

bool is_less(Line a, Line b, int64_t& lanes) {
  return is_negative({a.first - b.first, a.step - b.step}, lanes);
}

Line multiply_add(Line a, Line b, Line c, int64_t& lanes) {
  if (a.step != 0 && b.step != 0) lanes = 1;
  return {a.first * b.first + c.first, a.first * b.step + a.step * b.first + c.step};
}

struct Division {
  Line quotient, remainder;
};

Division divide(Line a, Line divisor, int64_t& lanes) {
  if (divisor.step != 0) lanes = 1;
  const int64_t by = divisor.first;
  if (by <= 0) return {{}, a};
  const int64_t first = a.first / by - (a.first % by < 0 ? 1 : 0);
  const int64_t step = std::abs(a.step) < by ? 0 : a.step / by;
  const Line remainder{a.first - first * by, a.step - step * by};
  is_negative(remainder, lanes);
  is_less(remainder, {by}, lanes);
  return {{first, step}, remainder};
}

}  // namespace

LineCode::LineCode(Expr row, Expr column, Bindings sizes)
    : column_(column),
      sizes_(std::move(sizes)),
      initial_(3),
      by_column_{false, true, false},
      expressions_{{row, kRow}, {column, kColumn}, {0, kZero}} {}

int LineCode::add(Expr expr) {
  if (const auto known = expressions_.find(expr); known != expressions_.end()) return known->second;
  return expressions_[expr] = translate(expr);
}

int LineCode::add_guards(std::span<const Expr> guards) {
  int failures = kZero;
  for (Expr guard : guards) {
    const int fails = assign({Kind::is_negative, add(guard)});
    failures = failures == kZero ? fails : assign({Kind::multiply_add, fails, add(1), failures});
  }
  return failures;
}

int LineCode::constant(int64_t value) {
  initial_.push_back({value});
  by_column_.push_back(false);
  return static_cast<int>(initial_.size()) - 1;
}

int LineCode::assign(Formula formula) {
  if (const auto known = formulas_.find(formula); known != formulas_.end()) return known->second;
  const int line = constant(0);
  by_column_[line] = by_column_[formula.a] || by_column_[formula.b] || by_column_[formula.c];
  (by_column_[line] ? column_code_ : row_code_).emplace_back(line, formula);
  return formulas_[formula] = line;
}

int LineCode::translate(Expr expr) {
  const auto is_symbol = [](Expr variable) { return variable.kind() == Expr::Kind::symbol; };
  if (std::ranges::all_of(expr.variables(), is_symbol)) return constant(expr.evaluate(sizes_));

  const auto fold = [&](Kind kind) {
    int line = add(expr.operands()[0]);
    for (Expr operand : expr.operands().subspan(1)) line = assign({kind, line, add(operand)});
    return line;
  };
  switch (expr.kind()) {
    case Expr::Kind::product: return fold(Kind::multiply_add);
    case Expr::Kind::quotient: return fold(Kind::quotient);
    case Expr::Kind::remainder: return fold(Kind::remainder);
    case Expr::Kind::minimum: return fold(Kind::minimum);
    case Expr::Kind::maximum: return fold(Kind::maximum);
    case Expr::Kind::sum: break;
    default: fail("the index {} is not bound", expr);
  }
  // The terms that change least come first, so that their sum is worked out once a row.
  std::vector<Term> terms = expr.terms();
  std::ranges::stable_sort(terms, {}, [&](const Term& term) {
    return std::pair(term.monomial.depends_on(column_), !term.monomial.is_constant());
  });
  int sum = kZero;
  for (const auto& [coefficient, monomial] : terms) {
    sum = monomial == 1 ? add(coefficient)
                        : assign({Kind::multiply_add, add(monomial), add(coefficient), sum});
  }
  return sum;
}

int64_t LineCode::enter_row(std::span<Line> lines, int64_t lanes) const {
  return evaluate(row_code_, lines, lanes);
}

int64_t LineCode::enter_column(std::span<Line> lines, int64_t lanes) const {
  return evaluate(column_code_, lines, lanes);
}

int64_t LineCode::evaluate(const Assignments& code, std::span<Line> lines, int64_t lanes) {
  for (const auto& [line, formula] : code) {
    const Line a = lines[formula.a], b = lines[formula.b];
    Line& result = lines[line];
    switch (formula.kind) {
      case Kind::multiply_add: result = multiply_add(a, b, lines[formula.c], lanes); break;
      case Kind::quotient: result = divide(a, b, lanes).quotient; break;
      case Kind::remainder: result = divide(a, b, lanes).remainder; break;
      case Kind::minimum: result = is_less(a, b, lanes) ? a : b; break;
      case Kind::maximum: result = is_less(a, b, lanes) ? b : a; break;
      case Kind::is_negative: result = {is_negative(a, lanes) ? 1 : 0}; break;
    }
  }
  return lanes;
}

}  // namespace cupola::cpu
