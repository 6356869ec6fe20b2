// Expressions as text, for people, and as JSON, for engine files.

#include <algorithm>
#include <array>

#include "base/check.h"
#include "base/expr_node.h"

namespace cupola {
namespace {

using Kind = Expr::Kind;

/// By kind. In JSON, anything but a constant is a list that starts with one of these.
constexpr auto kTags =
    std::to_array<std::string_view>({"", "symbol", "index", "+", "*", "//", "%", "min", "max"});

std::string_view tag(Expr a) { return kTags[static_cast<size_t>(a.kind())]; }

std::string bracketed(Expr a) {
  const bool is_operator = a.kind() >= Kind::sum && a.kind() <= Kind::remainder;
  return is_operator ? fmt::format("({})", a) : format_as(a);
}

}  // namespace

std::string format_as(Expr a) {
  std::string text;
  switch (a.kind()) {
    case Kind::constant: return std::to_string(a.range().min);
    case Kind::symbol:
    case Kind::index: return a.name();
    case Kind::minimum:
    case Kind::maximum: return fmt::format("{}({})", tag(a), fmt::join(a.operands(), ", "));
    case Kind::sum:
      for (const auto& [coefficient, monomial] : a.terms()) {
        if (!text.empty()) text += coefficient < 0 ? " - " : " + ";
        const int64_t shown = text.empty() ? coefficient : std::abs(coefficient);
        text += monomial == 1 ? std::to_string(shown)
                : shown == 1  ? format_as(monomial)
                              : fmt::format("{} * {}", shown, bracketed(monomial));
      }
      return text;
    default:
      for (Expr operand : a.operands()) {
        text += (text.empty() ? "" : fmt::format(" {} ", tag(a))) + bracketed(operand);
      }
      return text;
  }
}

void to_json(Json& json, Expr a) {
  if (a.is_constant()) {
    json = a.value();
    return;
  }
  json = Json::array({tag(a)});
  if (a.kind() == Kind::symbol) {
    json.insert(json.end(), {a.name(), a.range().min, a.range().max});
  } else if (a.kind() == Kind::sum) {
    for (const auto& [coefficient, monomial] : a.terms()) {
      json.push_back(coefficient == 1 ? Json(monomial) : Json::array({"*", coefficient, monomial}));
    }
  } else {
    if (a.kind() == Kind::index) json.push_back(a.name());
    for (Expr operand : a.operands()) json.push_back(operand);
  }
}

void from_json(const Json& json, Expr& a) {
  if (!json.is_array()) {
    a = json.get<int64_t>();
    return;
  }
  const auto* found = std::ranges::find(kTags, json.at(0).get<std::string>());
  require(found != kTags.end(), "unknown size operator {}", json.at(0).dump());
  const auto kind = static_cast<Kind>(found - kTags.begin());
  if (kind == Kind::symbol) {
    a = Expr::symbol(json.at(1), {json.at(2), json.at(3)});
  } else if (kind == Kind::index) {
    a = Expr::index(json.at(1), json.at(2).get<Expr>());
  } else {
    constexpr size_t kMostTerms = 1024;  // A product of sums expands exponentially.
    require(json.size() <= kMostTerms, "a size has more than {} terms", kMostTerms);
    a = json.at(1).get<Expr>();
    for (size_t i = 2; i < json.size(); ++i) {
      const Expr b = json[i].get<Expr>();
      require(kind != Kind::product || a.terms().size() * b.terms().size() <= kMostTerms,
              "a size has more than {} terms", kMostTerms);
      a = combine(kind, a, b);
    }
  }
}

}  // namespace cupola
