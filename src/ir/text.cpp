// Graphs as text, for people and cache keys, and as JSON, for engine files.

#include <charconv>

#include "base/check.h"
#include "ir/graph.h"

namespace cupola {
namespace {

struct PrintAttribute {
  std::string operator()(int64_t value) const { return std::to_string(value); }
  std::string operator()(double value) const {
    const std::string text = fmt::format("{}", value);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }
  std::string operator()(const std::string& value) const { return fmt::format("{:?}", value); }
  std::string operator()(const Shape& value) const { return fmt::format("{}", value); }
};

std::vector<std::string> names(const Values& values) {
  std::vector<std::string> names;
  for (Value value : values) names.push_back(fmt::format("%{}", value));
  return names;
}

Json attribute_to_json(const Attribute& attribute) {
  if (const auto* real = std::get_if<double>(&attribute)) return scalar_to_json(*real);
  return std::visit([](const auto& value) { return Json(value); }, attribute);
}

Attribute attribute_from_json(const Json& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_array()) return json.get<Shape>();
  return std::visit([](auto value) { return Attribute(value); }, scalar_from_json(json));
}

}  // namespace

std::string format_as(const Node& node) {
  std::vector<std::string> arguments = names(node.operands);
  for (const auto& [name, attribute] : node.attributes) {
    arguments.push_back(name + "=" + std::visit(PrintAttribute(), attribute));
  }
  return fmt::format("{} = {}({})", node.type, node.op, fmt::join(arguments, ", "));
}

std::string format_as(const Graph& graph) {
  std::string text;
  for (Value value = 0; value < graph.size(); ++value) {
    text += fmt::format("%{}: {}\n", value, graph[value]);
  }
  for (Value assumption : graph.assumptions) text += fmt::format("assume %{}\n", assumption);
  return text + fmt::format("return {}\n", fmt::join(names(graph.outputs), ", "));
}

Json scalar_to_json(Scalar scalar) {
  if (const auto* real = std::get_if<double>(&scalar)) return {{"real", fmt::format("{}", *real)}};
  return std::get<int64_t>(scalar);
}

Scalar scalar_from_json(const Json& json) {
  if (!json.is_object()) return json.get<int64_t>();
  const std::string text = json.at("real");
  double real = 0;
  require(std::from_chars(text.data(), text.data() + text.size(), real).ec == std::errc(),
          "{:?} is not a number", text);
  return real;
}

void to_json(Json& json, const Graph& graph) {
  Json nodes = Json::array();
  for (const Node& node : graph.nodes) {
    Json attributes = Json::object();
    for (const auto& [name, value] : node.attributes) attributes[name] = attribute_to_json(value);
    nodes.push_back({{"op", format_as(node.op)},
                     {"operands", node.operands},
                     {"attributes", attributes},
                     {"type", node.type},
                     {"origin", node.origin}});
  }
  json = {{"nodes", nodes}, {"outputs", graph.outputs}, {"assumptions", graph.assumptions}};
}

void from_json(const Json& json, Graph& graph) {
  graph = {};
  for (const Json& node : json.at("nodes")) {
    Attributes attributes;
    for (const auto& [name, value] : node.at("attributes").items()) {
      attributes[name] = attribute_from_json(value);
    }
    graph.add({parse_op(node.at("op").get<std::string>()), node.at("operands"), attributes,
               node.at("type"), node.at("origin")});
  }
  json.at("outputs").get_to(graph.outputs);
  json.at("assumptions").get_to(graph.assumptions);
  verify(graph);
}

}  // namespace cupola
