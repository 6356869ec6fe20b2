#pragma once

// What the files that implement Expr share.

#include "base/expr.h"

namespace cupola {

struct ExprNode {
  Expr::Kind kind;
  std::vector<Expr> operands = {};
  std::vector<int64_t> coefficients = {};  ///< Of a sum, one an operand.
  std::string name = {};
  Range range = {};  ///< Given for a constant or symbol, and otherwise derived by intern().
  std::vector<Expr> variables = {};
  uint64_t hash = 0;
};

/// Makes an expression of exactly this structure, or the constant if its range is a single value.
Expr intern(ExprNode node);

/// A monomial's factors: none for 1.
std::vector<Expr> factors_of(Expr monomial);
Expr product_of(std::vector<Expr> factors);
Expr sum_of(const std::vector<Term>& terms);

/// Builds an expression of this kind, simplified, from two operands.
Expr combine(Expr::Kind kind, Expr a, Expr b);

inline int64_t floor_divide(int64_t a, int64_t divisor) {
  return divisor <= 0 ? 0 : a / divisor - (a % divisor < 0 ? 1 : 0);
}

}  // namespace cupola
