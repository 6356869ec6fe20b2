#pragma once

// Index arithmetic for a run of lanes at a time.
//
// Along a run, `row` or `column` grows by a fixed step, and so does a position: until a remainder
// wraps, a guard flips, or a minimum changes sides. Evaluation ends the run there. So every load
// and store is strided and every guard is uniform, whatever the views were.

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "base/expr.h"

namespace cupola::cpu {

/// An integer that is `first + step * i` in lane i.
struct Line {
  int64_t first = 0, step = 0;
};

/// Expressions of a row and a column, as straight-line code over numbered lines.
class LineCode {
 public:
  /// The lines that the caller sets, and the one that is always zero.
  static constexpr int kRow = 0, kColumn = 1, kZero = 2;

  LineCode(Expr row, Expr column, Bindings sizes);

  /// The line that holds `expr`, which must have no other index.
  int add(Expr expr);
  /// A line that is zero if no guard is negative.
  int add_guards(std::span<const Expr> guards);
  [[nodiscard]] bool depends_on_column(int line) const { return by_column_[line]; }

  /// One for each line, with the constants in place.
  [[nodiscard]] const std::vector<Line>& initial() const { return initial_; }
  /// These compute the lines that do not depend on the column, and those that do. They return for
  /// how many of the `lanes` the results hold: at least one.
  int64_t enter_row(std::span<Line> lines, int64_t lanes) const;
  int64_t enter_column(std::span<Line> lines, int64_t lanes) const;

 private:
  enum class Kind : uint8_t { multiply_add, quotient, remainder, minimum, maximum, is_negative };

  struct Formula {
    Kind kind;
    int a, b = kZero, c = kZero;

    auto operator<=>(const Formula&) const = default;
  };
  using Assignments = std::vector<std::pair<int, Formula>>;

  int constant(int64_t value);
  int assign(Formula formula);
  int translate(Expr expr);
  static int64_t evaluate(const Assignments& code, std::span<Line> lines, int64_t lanes);

  Expr column_;
  Bindings sizes_;
  std::vector<Line> initial_;
  std::vector<bool> by_column_;
  Assignments row_code_, column_code_;
  ExprMap<int> expressions_;
  std::map<Formula, int> formulas_;
};

}  // namespace cupola::cpu
