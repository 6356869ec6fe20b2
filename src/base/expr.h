#pragma once

// Symbolic integers. One type serves shapes, indices, grids and buffer sizes.

#include <fmt/format.h>

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"

namespace cupola {

/// Inclusive bounds. Magnitudes saturate at kUnbounded, which stands for infinity.
struct Range {
  static constexpr int64_t kUnbounded = int64_t{1} << 62;
  int64_t min = 0, max = 0;

  [[nodiscard]] bool contains(int64_t value) const { return min <= value && value <= max; }
};

/// Values of symbols and indices, by name.
using Bindings = std::map<std::string, int64_t>;

struct ExprNode;
struct Term;

/// An interned polynomial over symbols, indices, quotients, remainders, minima and maxima. It is
/// simplified as it is built, so == compares pointers: equal means always equal, and unequal means
/// not known to be.
class Expr {
 public:
  enum class Kind : uint8_t {
    constant,
    symbol,     ///< A size that is bound once a call.
    index,      ///< A position in [0, operand 0).
    sum,        ///< Of terms().
    product,    ///< Of two or more operands, none a constant, sum or product.
    quotient,   ///< Rounded down.
    remainder,  ///< Never negative.
    minimum,
    maximum,
  };

  Expr(int64_t value = 0);  // NOLINT(google-explicit-constructor): static is the constant case.
  static Expr symbol(std::string name, Range range);
  static Expr index(std::string name, Expr extent);

  [[nodiscard]] Kind kind() const;
  [[nodiscard]] Range range() const;
  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] std::span<const Expr> operands() const;
  /// Any expression as a sum. The constant, whose monomial is 1, comes last.
  [[nodiscard]] std::vector<Term> terms() const;
  /// The symbols and indices that its value depends on, in order.
  [[nodiscard]] std::span<const Expr> variables() const;
  [[nodiscard]] bool depends_on(Expr variable) const;

  [[nodiscard]] bool is_constant() const { return kind() == Kind::constant; }
  /// The constant, which it must be.
  [[nodiscard]] int64_t value() const;
  [[nodiscard]] int64_t evaluate(const Bindings& bindings) const;

  bool operator==(const Expr&) const = default;
  /// Orders by structure, never by address, so that generated code is the same in every run.
  struct Order {
    bool operator()(Expr a, Expr b) const;
  };

 private:
  friend Expr intern(ExprNode node);
  explicit Expr(const ExprNode& node) : node_(&node) {}

  const ExprNode* node_;
};

struct Term {
  int64_t coefficient;
  Expr monomial;
};

template <class T>
using ExprMap = std::map<Expr, T, Expr::Order>;

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
/// Division rounds down, as in Python. A divisor is never negative, and is zero only where the
/// result goes unused, as in the strides of an empty tensor.
Expr operator/(Expr a, Expr divisor);
Expr operator%(Expr a, Expr divisor);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
inline Expr ceil_div(Expr a, Expr divisor) { return (a + divisor - 1) / divisor; }
inline Expr round_up(Expr a, Expr unit) { return ceil_div(a, unit) * unit; }

/// These are true only if that can be proved.
bool is_multiple(Expr a, Expr divisor);
bool is_less(Expr a, Expr b);

/// Undoes a split into digits: x / d * d + x % d becomes x.
Expr join_digits(Expr a);

Expr substitute(Expr a, const ExprMap<Expr>& replacements);

/// The s for which `a` is its value at `variable` = 0 plus s * `variable`, if there is one.
std::optional<Expr> stride_along(Expr a, Expr variable);

std::string format_as(Expr a);
void to_json(Json& json, Expr a);
void from_json(const Json& json, Expr& a);

}  // namespace cupola

/// Without this, fmt would put the sizes of a shape in quotes, as it does any text in a list.
template <>
struct fmt::formatter<cupola::Expr> {
  static constexpr auto parse(format_parse_context& context) { return context.begin(); }
  static auto format(cupola::Expr a, format_context& context) {
    return fmt::format_to(context.out(), "{}", format_as(a));
  }
};
