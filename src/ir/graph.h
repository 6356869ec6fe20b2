#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/type.h"
#include "ir/ops.h"

namespace cupola {

/// A node has one result, so a value is its node's position in the graph.
using Value = int;
using Values = std::vector<Value>;

/// A literal: a double if its dtype is a float, and otherwise an integer.
using Scalar = std::variant<int64_t, double>;

using Attribute = std::variant<int64_t, double, std::string, Shape>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

/// Where in the user's model a node came from.
struct Origin {
  std::string module, source;

  bool operator==(const Origin&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Origin, module, source)

struct Node {
  Op op;
  Values operands = {};
  Attributes attributes = {};
  Type type = {};
  Origin origin = {};

  [[nodiscard]] int64_t integer(std::string_view name) const;
  [[nodiscard]] double real(std::string_view name) const;
  [[nodiscard]] const std::string& text(std::string_view name) const;
  [[nodiscard]] const Shape& sizes(std::string_view name) const;
  [[nodiscard]] Ints ints(std::string_view name) const { return evaluate(sizes(name)); }
  /// The value of a literal.
  [[nodiscard]] Scalar scalar() const;
  [[nodiscard]] bool is_literal(double value) const;
  /// Whether it is a literal that nothing depends on, so that it need not be written.
  [[nodiscard]] bool is_blank() const { return op == Op::literal && attributes.contains("blank"); }
};

/// Functional SSA: operands come before their users.
struct Graph {
  std::deque<Node> nodes;  ///< A deque, so that references outlive additions.
  Values inputs, outputs;
  /// Booleans, computed from weights alone, that a pass found true and relied on.
  Values assumptions;

  const Node& operator[](Value value) const { return nodes[value]; }
  [[nodiscard]] int size() const { return static_cast<int>(nodes.size()); }

  /// Checks a node against the op table, completes its type, and appends it. `node.type` must
  /// hold what the operands do not imply: a leaf's type, a cast's dtype, a view's shape.
  Value add(Node node);
};

/// Checks a whole graph, by building it again.
void verify(const Graph& graph);

/// One line a node, free of origins: equal graphs print alike.
std::string format_as(const Graph& graph);
std::string format_as(const Node& node);

/// Scalars include infinities and NaN, which JSON's numbers do not.
Json scalar_to_json(Scalar scalar);
Scalar scalar_from_json(const Json& json);

void to_json(Json& json, const Graph& graph);
void from_json(const Json& json, Graph& graph);

}  // namespace cupola
