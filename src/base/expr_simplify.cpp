// Division, remainder and comparison. Each rule is an identity over all the values that its
// operands can take: a wrong one here is a silently wrong tensor.

#include <algorithm>
#include <numeric>

#include "base/check.h"
#include "base/expr_node.h"

namespace cupola {
namespace {

using Kind = Expr::Kind;

bool is_nonnegative(Expr a) { return a.range().min >= 0; }

bool has_index(Expr a) {
  return std::ranges::any_of(a.variables(), [](Expr v) { return v.kind() == Kind::index; });
}

/// A value that `a` never exceeds, free of indices where possible.
Expr upper_bound(Expr a) {
  if (!has_index(a)) return a;
  switch (a.kind()) {
    case Kind::index:
    case Kind::remainder: return upper_bound(a.operands().back()) - 1;
    case Kind::quotient:
      return has_index(a.operands()[1]) ? a : upper_bound(a.operands()[0]) / a.operands()[1];
    case Kind::sum:
    case Kind::product: {
      Expr total;
      for (const auto& [coefficient, monomial] : a.terms()) {
        const std::vector<Expr> factors = factors_of(monomial);
        const bool grows = coefficient > 0 && std::ranges::all_of(factors, is_nonnegative);
        Expr term = coefficient;
        for (Expr factor : factors) term = term * (grows ? upper_bound(factor) : factor);
        total = total + term;
      }
      return total;
    }
    default: return a;
  }
}

std::optional<Term> divide_exactly(const Term& a, const Term& divisor) {
  if (a.coefficient % divisor.coefficient != 0) return std::nullopt;
  std::vector<Expr> factors = factors_of(a.monomial);
  for (Expr factor : factors_of(divisor.monomial)) {
    const auto at = std::ranges::find(factors, factor);
    if (at == factors.end()) return std::nullopt;
    factors.erase(at);
  }
  return Term{a.coefficient / divisor.coefficient, product_of(std::move(factors))};
}

/// a = whole * divisor + rest.
struct Split {
  Expr whole, rest;
};

Split split(Expr a, Expr divisor) {
  const std::vector<Term> divisor_terms = divisor.terms();
  if (divisor_terms.empty()) return {0, a};
  const Term leading = std::ranges::max(
      divisor_terms, {}, [](const Term& term) { return factors_of(term.monomial).size(); });
  Split result{0, a};
  // Long division. A divisor with one term needs one round, and sizes have few factors.
  for (int round = 0; round < 8; ++round) {
    std::vector<Term> found;
    for (const Term& term : result.rest.terms()) {
      if (const auto part = divide_exactly(term, leading)) {
        found.push_back(*part);
      } else if (term.monomial == 1 && divisor.is_constant()) {
        found.push_back({floor_divide(term.coefficient, divisor.value()), 1});
      }
    }
    if (divisor_terms.size() > 1 && !found.empty()) {
      found = {std::ranges::max(found, {},
                                [](const Term& term) { return factors_of(term.monomial).size(); })};
    }
    const Expr part = sum_of(found);
    if (part == 0) break;
    result = {result.whole + part, result.rest - part * divisor};
  }
  const bool made_negative = divisor_terms.size() > 1 && is_nonnegative(a) &&
                             !(is_nonnegative(result.rest) && is_nonnegative(result.whole));
  return made_negative ? Split{0, a} : result;
}

/// a / divisor, if that is the same constant throughout.
std::optional<int64_t> constant_quotient(Expr a, Expr divisor) {
  if (is_nonnegative(a) && is_less(a, divisor)) return 0;
  if (a.range().max < 0 && is_nonnegative(a + divisor)) return -1;
  return std::nullopt;
}

/// a = unit * high + low with 0 <= low < unit, and divisor = unit * high_divisor.
struct Digits {
  Expr unit, high, low, high_divisor;
};

std::optional<Digits> split_digits(Expr a, Expr divisor) {
  const std::vector<Term> divisor_terms = divisor.terms();
  if (divisor_terms.size() != 1) return std::nullopt;
  for (const Term& term : a.terms()) {
    std::vector<Expr> shared;
    std::ranges::set_intersection(factors_of(term.monomial), factors_of(divisor_terms[0].monomial),
                                  std::back_inserter(shared), Expr::Order());
    if (!std::ranges::all_of(shared, is_nonnegative)) continue;
    const Expr unit = product_of(shared) * std::gcd(term.coefficient, divisor_terms[0].coefficient);
    if (unit == 1 || unit == divisor) continue;
    const auto [high, low] = split(a, unit);
    if (constant_quotient(low, unit) == 0) return Digits{unit, high, low, divisor / unit};
  }
  return std::nullopt;
}

/// Replaces c * (x % m) by c * x wherever `divisor` divides c * m.
Expr drop_inner_remainders(Expr a, Expr divisor) {
  Expr total;
  for (const auto& [coefficient, monomial] : a.terms()) {
    const bool drop = monomial.kind() == Kind::remainder &&
                      is_multiple(monomial.operands()[1] * coefficient, divisor);
    total = total + (drop ? monomial.operands()[0] : monomial) * coefficient;
  }
  return total;
}

bool contains_terms(Expr a, Expr part) {
  const std::vector<Term> terms = a.terms();
  return std::ranges::all_of(part.terms(), [&](const Term& wanted) {
    return std::ranges::any_of(terms, [&](const Term& term) {
      return term.monomial == wanted.monomial && term.coefficient == wanted.coefficient;
    });
  });
}

/// Calls `f(remainder, cofactor)` for each way to write a term of `a` so, until it gives a result.
template <class Function>
std::optional<Expr> search_remainders(Expr a, Function f) {
  for (const Term& term : a.terms()) {
    for (Expr factor : factors_of(term.monomial)) {
      if (factor.kind() != Kind::remainder) continue;
      const auto cofactor = divide_exactly(term, {1, factor});
      if (!cofactor) continue;
      if (const std::optional<Expr> result = f(factor, sum_of({*cofactor}))) return result;
    }
  }
  return std::nullopt;
}

std::optional<Expr> join_one_digit(Expr a) {
  return search_remainders(a, [&](Expr low, Expr scale) -> std::optional<Expr> {
    const Expr x = low.operands()[0], base = low.operands()[1], high = x / base;
    if (const Expr both = scale * (low + high * base); contains_terms(a, both)) {
      return a - both + scale * x;
    }
    return search_remainders(a, [&](Expr next, Expr) -> std::optional<Expr> {
      const Expr next_base = next.operands()[1], both = scale * (low + next * base);
      if (next == low || !contains_terms(a, both) || high % next_base != next) return std::nullopt;
      return a - both + scale * (x % (base * next_base));
    });
  });
}

Expr extremum(Kind kind, Expr a, Expr b) {
  if (is_less(b - 1, a)) std::swap(a, b);
  if (is_less(a - 1, b)) return kind == Kind::minimum ? a : b;
  if (Expr::Order()(b, a)) std::swap(a, b);
  return intern({.kind = kind, .operands = {a, b}});
}

}  // namespace

bool is_less(Expr a, Expr b) {
  const Expr excess = a - b;
  return excess.range().max < 0 || upper_bound(excess).range().max < 0;
}

bool is_multiple(Expr a, Expr divisor) { return split(a, divisor).rest == 0; }

Expr operator/(Expr a, Expr divisor) {
  require(divisor.range().max >= 0, "division by {}", divisor);
  if (divisor == 0) return 0;
  const auto [whole, rest] = split(a, divisor);
  if (rest == 0) return whole;
  if (const auto quotient = constant_quotient(rest, divisor)) return whole + *quotient;
  if (const auto digits = split_digits(rest, divisor)) {
    return whole + digits->high / digits->high_divisor;
  }
  if (rest.kind() == Kind::quotient) {
    return whole + rest.operands()[0] / (rest.operands()[1] * divisor);
  }
  if (rest.kind() == Kind::remainder && is_multiple(rest.operands()[1], divisor)) {
    return whole + rest.operands()[0] / divisor % (rest.operands()[1] / divisor);
  }
  return whole + intern({.kind = Kind::quotient, .operands = {rest, divisor}});
}

Expr operator%(Expr a, Expr divisor) {
  require(divisor.range().max >= 0, "division by {}", divisor);
  if (divisor == 0) return 0;
  const Expr rest = split(a, divisor).rest;
  if (rest == 0) return 0;
  if (const auto quotient = constant_quotient(rest, divisor)) return rest - divisor * *quotient;
  if (const Expr plain = drop_inner_remainders(rest, divisor); plain != rest)
    return plain % divisor;
  if (const auto digits = split_digits(rest, divisor)) {
    return digits->high % digits->high_divisor * digits->unit + digits->low;
  }
  if (const Expr quotient = rest / divisor; quotient.is_constant()) {
    return rest - divisor * quotient;
  }
  return intern({.kind = Kind::remainder, .operands = {rest, divisor}});
}

Expr min(Expr a, Expr b) { return extremum(Kind::minimum, a, b); }
Expr max(Expr a, Expr b) { return extremum(Kind::maximum, a, b); }

Expr join_digits(Expr a) {
  // A join can simplify back into digits, so the number of rounds is bounded.
  for (size_t rounds = a.terms().size(); rounds > 0; --rounds) {
    const std::optional<Expr> joined = join_one_digit(a);
    if (!joined) break;
    a = *joined;
  }
  return a;
}

}  // namespace cupola
