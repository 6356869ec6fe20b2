// Scalar programs as text, for people, and as JSON, for the CPU's steps.

#include <algorithm>
#include <array>

#include "base/check.h"
#include "fuse/program.h"

namespace cupola {
namespace {

using Kind = Instruction::Kind;

constexpr auto kKinds = std::to_array<std::string_view>(
    {"literal", "index", "inside", "load", "apply", "reduce", "bind"});

std::string describe(const Instruction& x) {
  switch (x.kind) {
    case Kind::literal: return std::visit([](auto v) { return fmt::format("{}", v); }, x.literal);
    case Kind::index: return format_as(x.position);
    case Kind::inside: return "true";
    case Kind::load: return fmt::format("in{}[{}]", x.buffer, x.position);
    case Kind::apply: return fmt::format("{}(v{})", x.op, fmt::join(x.operands, ", v"));
    case Kind::reduce: return fmt::format("reduce {}(v{})", x.op, x.operands[0]);
    case Kind::bind: return fmt::format("bind {} to v{}", x.position, x.operands[0]);
  }
  return {};
}

}  // namespace

std::string format_as(const Program& program) {
  std::string text =
      fmt::format("rows {}, columns {}\n", extent(program.row), extent(program.column));
  for (size_t i = 0; i < program.code.size(); ++i) {
    const Instruction& x = program.code[i];
    text += fmt::format("v{}: {} = {}", i, x.dtype, describe(x));
    if (!x.guards.empty()) text += fmt::format(" if {} >= 0", fmt::join(x.guards, ", "));
    text += '\n';
  }
  for (size_t i = 0; i < program.stores.size(); ++i) {
    const auto& [value, position, scatter] = program.stores[i];
    text += fmt::format("out{}[{}] = v{}", i, position, value);
    if (scatter) text += fmt::format(" by {} if v{}", scatter->combine, scatter->condition);
    text += '\n';
  }
  return text;
}

void to_json(Json& json, const Program& program) {
  require(program.lane == 0, "lanes are chosen where a program runs, and are not saved");
  json = {{"rows", program.row_shape}, {"columns", program.column_shape},
          {"inputs", program.inputs},  {"outputs", program.outputs},
          {"code", Json::array()},     {"stores", Json::array()}};
  for (const Instruction& x : program.code) {
    json["code"].push_back({{"kind", kKinds[static_cast<size_t>(x.kind)]},
                            {"dtype", x.dtype},
                            {"op", format_as(x.op)},
                            {"operands", x.operands},
                            {"literal", scalar_to_json(x.literal)},
                            {"buffer", x.buffer},
                            {"position", x.position},
                            {"guards", x.guards}});
  }
  for (const auto& [value, position, scatter] : program.stores) {
    Json& store = json["stores"].emplace_back(Json{{"value", value}, {"position", position}});
    if (!scatter) continue;
    store["combine"] = format_as(scatter->combine);
    store["condition"] = scatter->condition;
  }
}

void from_json(const Json& json, Program& program) {
  program = {.row_shape = json.at("rows"),
             .column_shape = json.at("columns"),
             .inputs = json.at("inputs"),
             .outputs = json.at("outputs")};
  program.row = Expr::index("row", element_count(program.row_shape));
  program.column = Expr::index("column", element_count(program.column_shape));
  for (const Json& x : json.at("code")) {
    const auto* kind = std::ranges::find(kKinds, x.at("kind").get<std::string>());
    require(kind != kKinds.end(), "unknown instruction {}", x.at("kind").dump());
    program.code.push_back({static_cast<Kind>(kind - kKinds.begin()), x.at("dtype"),
                            parse_op(x.at("op").get<std::string>()), x.at("operands"),
                            scalar_from_json(x.at("literal")), x.at("buffer"), x.at("position"),
                            x.at("guards")});
  }
  for (const Json& store : json.at("stores")) {
    program.stores.push_back({store.at("value"), store.at("position")});
    if (!store.contains("combine")) continue;
    program.stores.back().scatter =
        Store::Scatter{parse_op(store["combine"].get<std::string>()), store.at("condition")};
  }
}

}  // namespace cupola
