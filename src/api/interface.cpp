#include "api/interface.h"

#include "base/check.h"
#include "runtime/engine_file.h"

namespace cupola {
namespace {

int64_t checked(__int128 value) {
  require<InputError>(-Range::kUnbounded <= value && value <= Range::kUnbounded,
                      "a condition on the inputs' sizes overflows");
  return static_cast<int64_t>(value);
}

int64_t modulo(int64_t a, int64_t b) { return b == 0 ? a : (a % b + b) % b; }

int64_t power(int64_t base, int64_t exponent) {
  if (exponent <= 0) return 1;
  const int64_t root = power(base, exponent / 2);
  return checked(__int128{checked(__int128{root} * root)} * (exponent % 2 == 0 ? 1 : base));
}

/// A formula is a number, a symbol's name, or SymPy's name for a function and then its operands.
int64_t solve(const Json& formula, const Bindings& sizes) {
  using Int = int64_t;
  static constexpr auto kDivide = [](Int a, Int b) { return b == 0 ? 0 : (a - modulo(a, b)) / b; };
  static const std::map<std::string, std::function<Int(Int, Int)>> functions{
      {"Add", [](Int a, Int b) { return checked(__int128{a} + b); }},
      {"Mul", [](Int a, Int b) { return checked(__int128{a} * b); }},
      {"Pow", power},
      {"FloorDiv", kDivide},
      {"CleanDiv", kDivide},
      {"Mod", modulo},
      {"PythonMod", modulo},
      {"Min", [](Int a, Int b) { return std::min(a, b); }},
      {"Max", [](Int a, Int b) { return std::max(a, b); }},
      {"Equality", std::equal_to()},
      {"Unequality", std::not_equal_to()},
      {"StrictLessThan", std::less()},
      {"LessThan", std::less_equal()},
      {"StrictGreaterThan", std::greater()},
      {"GreaterThan", std::greater_equal()},
      {"And", std::logical_and()},
      {"Or", std::logical_or()},
  };
  if (formula.is_string()) return sizes.at(formula);
  if (formula.is_boolean()) return formula.get<bool>() ? 1 : 0;
  if (!formula.is_array()) return checked(formula.get<Int>());
  const auto& function = functions.at(formula.at(0));
  Int value = solve(formula.at(1), sizes);
  for (size_t i = 2; i < formula.size(); ++i) value = function(value, solve(formula[i], sizes));
  return value;
}

}  // namespace

Interface::Interface(std::string_view front, const Plan& plan) : input_names_(plan.input_names) {
  const Json json = parse_limited(front).at("interface");
  name_outputs(json.at("result"), "");
  json.at("conditions").get_to(conditions_);
  Bindings usual;
  for (const auto& [symbol, at] : json.at("sources").items()) {
    const Source source{at.at("input"), at.at("axis"), at.at("scale"),
                        checked(at.at("offset").get<int64_t>())};
    require<Error>(source.scale > 0, "the size {} has no scale", symbol);
    const Expr size = plan.inputs.at(source.input).shape.at(source.axis);
    usual[symbol] = (size.evaluate(plan.usual) - source.offset) / source.scale;
    sources_[symbol] = source;
  }
  for (const Json& condition : conditions_) solve(condition, usual);  // Throws if it is malformed.
}

void Interface::name_outputs(const Json& tree, const std::string& path) {
  if (tree.contains("tensor") && !path.empty()) output_names_.try_emplace(tree["tensor"], path);
  if (!tree.contains("children")) return;
  for (size_t i = 0; i < tree["children"].size(); ++i) {
    const Json& key = tree.at("keys").at(i);
    const std::string step = key.is_string() ? key.get<std::string>() : key.dump();
    name_outputs(tree["children"].at(i), path.empty() ? step : fmt::format("{}.{}", path, step));
  }
}

std::string Interface::output_name(int output) const {
  const auto found = output_names_.find(output);
  return found == output_names_.end() ? std::to_string(output) : found->second;
}

void Interface::check_conditions(std::span<const Argument> inputs) const {
  if (conditions_.empty()) return;
  Bindings sizes;
  for (const auto& [symbol, at] : sources_) {
    sizes[symbol] = (inputs[at.input].shape[at.axis] - at.offset) / at.scale;
  }
  for (const Json& condition : conditions_) {
    if (solve(condition, sizes) != 0) continue;
    std::vector<std::string> found;
    for (const auto& [symbol, at] : sources_) {
      found.push_back(fmt::format("{} is {} (axis {} of '{}')", symbol, sizes[symbol], at.axis,
                                  input_names_[at.input]));
    }
    fail<InputError>(
        "{}, but the model was captured for sizes where {}. Compile again with such an example.",
        fmt::join(found, " and "), condition.dump());
  }
}

}  // namespace cupola
