#include "ir/masking.h"

#include <span>

#include "base/check.h"

namespace cupola {

Masking Masking::of(const Graph& graph, const Node& attention) {
  const auto has = [&](std::string_view name) { return attention.attributes.contains(name); };
  Masking masking;
  std::span<const Value> operands = std::span(attention.operands).subspan(3);
  if (has("edit")) {
    const Json text = Json::parse(attention.text("edit"), nullptr, false);
    require(text.is_object(), "an attention's edit is no graph");
    const size_t inputs = masking.edit.emplace(text.get<Graph>()).inputs.size();
    require(0 < inputs && inputs <= operands.size() + 1, "an attention lacks its edit's terms");
    masking.terms.assign(operands.end() - static_cast<ptrdiff_t>(inputs - 1), operands.end());
    operands = operands.first(operands.size() - masking.terms.size());
  }
  for (Value operand : operands) {
    (graph[operand].type.dtype == DType::boolean ? masking.mask : masking.bias) = operand;
  }
  if (has("fill")) masking.fill = attention.real("fill");
  if (has("future")) masking.hides_future = attention.integer("future") != 0;
  if (has("safe")) masking.is_safe = attention.integer("safe") != 0;
  if (has("replaces")) {
    const Json text = attention.text("replaces");
    masking.replaces = text.get<Replaces>();
    require(Json(masking.replaces) == text, "a fill cannot replace {}", text.dump());
  }
  return masking;
}

Node Masking::applied_to(Node attention) const {
  attention.operands.resize(3);
  if (mask) attention.operands.push_back(*mask);
  if (bias) attention.operands.push_back(*bias);
  attention.operands.insert(attention.operands.end(), terms.begin(), terms.end());
  const auto set = [&](const std::string& name, bool is_needed, Attribute value) {
    attention.attributes.erase(name);
    if (is_needed) attention.attributes[name] = std::move(value);
  };
  const bool hides = mask || hides_future;
  set("edit", edit.has_value(), edit ? Json(*edit).dump() : "");
  set("fill", hides && fill != Masking().fill, fill);
  set("future", hides_future, int64_t{1});
  set("replaces", hides && replaces != Replaces::nothing, Json(replaces).get<std::string>());
  set("safe", !is_safe, int64_t{0});
  return attention;
}

}  // namespace cupola
