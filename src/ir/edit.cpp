#include "ir/edit.h"

#include <algorithm>
#include <cmath>

namespace cupola {

Value inline_graph(Builder& builder, const Graph& graph, const Values& inputs) {
  Values copies;
  for (const Node& node : graph.nodes) {
    Values operands;
    for (Value operand : node.operands) operands.push_back(copies[operand]);
    copies.push_back(node.op == Op::input ? inputs[node.integer("index")]
                                          : builder.clone(node, std::move(operands)));
  }
  return copies[graph.outputs[0]];
}

Masking with_edit_as_bias(Builder& builder, Masking masking, Value products) {
  Values inputs = std::exchange(masking.terms, {});
  inputs.insert(inputs.begin(), products);
  masking.bias = inline_graph(builder, masking.edit.value(), inputs);
  masking.edit.reset();
  return masking;
}

bool is_valid_edit(const Graph& edit, const Shape& scores, const std::vector<Type>& terms) {
  const auto type_of = [&](Value value) { return edit[value].type; };
  const auto are_scores = [&](Value value) {
    const auto& [dtype, shape] = edit[value].type;
    return is_float(dtype) && !is_narrow(dtype) && shape == scores;
  };
  if (edit.inputs.empty() || edit.outputs.size() != 1 || !are_scores(edit.inputs[0]) ||
      !are_scores(edit.outputs[0]) ||
      !std::ranges::equal(std::span(edit.inputs).subspan(1), terms, {}, type_of)) {
    return false;
  }
  std::vector<bool> follows;
  for (const Node& node : edit.nodes) {
    const Category kind = category(node.op);
    const bool reads = std::ranges::any_of(node.operands, [&](Value v) { return follows[v]; });
    const bool keeps_place = kind == Category::scalar || node.op == Op::reshape;
    const bool is_plain = kind == Category::leaf || kind == Category::view || node.op == Op::gather;
    if (node.op == Op::weight || node.op == Op::unpack || !(keeps_place || (is_plain && !reads))) {
      return false;
    }
    follows.push_back(reads || std::ssize(follows) == edit.inputs[0]);
  }
  return true;
}

std::optional<double> cap_of(const Graph& edit) {
  // Within these, no factor becomes zero or infinite, and nor does a float16 after the tanh.
  constexpr double kLeast = 1e-4, kMost = 1e4;
  double factor = 1, largest = 1;
  std::optional<double> cap;
  for (Value value = edit.outputs[0]; value != edit.inputs[0]; value = edit[value].operands[0]) {
    const Node& node = edit[value];
    if (!is_float(node.type.dtype) || is_narrow(node.type.dtype)) return std::nullopt;
    if ((node.op == Op::mul || node.op == Op::div) && edit[node.operands[1]].op == Op::literal) {
      const double number = std::abs(edit[node.operands[1]].real("value"));
      if (!(kLeast <= number && number <= kMost)) return std::nullopt;
      const double times = node.op == Op::mul ? number : 1 / number;
      factor *= times;
      largest *= std::max(times, 1.);
    } else if (node.op == Op::tanh && !cap && largest <= kMost) {
      cap = factor;
    } else if (node.op != Op::cast && node.op != Op::reshape) {
      return std::nullopt;
    }
  }
  return cap;
}

}  // namespace cupola
