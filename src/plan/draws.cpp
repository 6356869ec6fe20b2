#include "plan/draws.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/half.h"
#include "ir/analysis.h"
#include "ir/bags.h"

namespace cupola {
namespace {

constexpr double kShareOfFalse = 0.125;

bool is_integer(DType dtype) { return !is_float(dtype) && dtype != DType::boolean; }

/// Operands that hold positions, each with the length of the axis that those lie along.
using Positions = std::vector<std::pair<Value, Expr>>;

Positions indices_of(const Graph& graph, const Node& node) {
  Positions indices;
  if (node.op == Op::gather || node.op == Op::scatter) {
    for (Expr size : graph[node.operands[0]].type.shape) {
      indices.emplace_back(node.operands[indices.size() + 1], size);
    }
  } else if (node.op == Op::resample) {
    for (size_t i = 1; i < node.operands.size(); i += 2) {
      indices.emplace_back(node.operands[i], graph[node.operands[0]].type.shape[i / 2 + 1]);
    }
  } else if (node.op == Op::routed) {
    indices.emplace_back(node.operands[2], graph[node.operands[1]].type.shape[0]);
  } else if (node.op == Op::bag) {
    for (const BagTable& table : tables_of(node)) {
      indices.emplace_back(table.ids, graph[table.rows].type.shape[0]);
    }
  }
  return indices;
}

Positions offsets_of(const Graph& graph, const Node& node) {
  if (node.op != Op::bag) return {};
  Positions offsets;
  for (const BagTable& table : tables_of(node)) {
    offsets.emplace_back(table.offsets, graph[table.ids].type.shape[0]);
  }
  return offsets;
}

/// For each integer value that goes into some positions, the shortest axis that they lie along.
std::map<Value, int64_t> extents_of(Positions (*positions_of)(const Graph&, const Node&),
                                    const Graph& graph, const Bindings& sizes) {
  std::map<Value, int64_t> extents;
  const auto limit = [&](Value value, int64_t extent) {
    if (!is_integer(graph[value].type.dtype)) return;
    int64_t& known = extents.try_emplace(value, extent).first->second;
    known = std::min(known, extent);
  };
  for (Value value = graph.size(); value-- > 0;) {
    const Positions positions = positions_of(graph, graph[value]);
    for (const auto& [operand, size] : positions) limit(operand, size.evaluate(sizes));
    for (Value operand : graph[value].operands) {
      const bool is_position =
          std::ranges::count(positions, operand, &Positions::value_type::first) > 0;
      if (!is_position && extents.contains(value)) limit(operand, extents[value]);
    }
  }
  return extents;
}

/// Bytes take every value. Wider integers stay as small, so that their products do not overflow.
Draw draw_of(DType dtype) {
  if (dtype == DType::u8) return {0, 255};
  if (dtype == DType::i64) return {0, 127};  // These are lengths and positions.
  return is_integer(dtype) ? Draw{-128, 127} : Draw();
}

/// If `input` goes into the weights of a recurrence, their bound when PyTorch makes them. Larger
/// ones would make the layer chaotic, so that no two candidates agreed.
std::optional<double> recurrent_scale(const Region& region, Value input) {
  const Graph& graph = region.graph;
  const std::optional<Value> anchor = region.anchor(Op::recurrence);
  if (!anchor || !is_float(graph[input].type.dtype)) return std::nullopt;
  const auto is_input = [&](Value value) { return graph[value].op == Op::input; };
  const Values leaves = extract(graph, {graph[*anchor].operands[1]}, is_input).leaves;
  if (std::ranges::count(leaves, input) == 0) return std::nullopt;
  return 1 / std::sqrt(static_cast<double>(graph[*anchor].type.shape.back().value()));
}

/// If `input` scales the sums of eight-bit integers, a bound that leaves most results in the range
/// of a byte. With a larger one they would saturate, and hide a wrong bias or residual.
std::optional<double> sums_scale(const Graph& graph, Value input, const Bindings& sizes) {
  for (const Node& node : graph.nodes) {
    if (node.op != Op::mul || look_through_views(graph, node.operands[1]) != input) continue;
    const Node& cast = graph[node.operands[0]];
    if (cast.op != Op::cast) continue;
    const Node& sums = graph[cast.operands[0]];
    if (sums.op != Op::matmul && sums.op != Op::convolution) continue;
    const std::span<const Expr> filter = graph[sums.operands[1]].type.shape;
    const Expr depth = sums.op == Op::matmul ? filter.back() : element_count(filter.subspan(1));
    if (sums.type.dtype == DType::i32)
      return 1 / (128 * std::sqrt(1. + static_cast<double>(depth.evaluate(sizes))));
  }
  return std::nullopt;
}

}  // namespace

std::vector<Draw> draws_for(const Graph& graph, const Bindings& sizes) {
  const std::map<Value, int64_t> extents = extents_of(indices_of, graph, sizes);
  const std::map<Value, int64_t> bagged = extents_of(offsets_of, graph, sizes);
  std::set<Value> searched;
  for (const Node& node : graph.nodes) {
    if (node.op == Op::search) searched.insert(look_through_views(graph, node.operands[0]));
  }
  std::vector<Draw> draws;
  for (Value input : graph.inputs) {
    const auto& [dtype, shape] = graph[input].type;
    Draw& draw = draws.emplace_back(draw_of(dtype));
    if (bagged.contains(input) && !shape.empty()) {
      draw = {.low = 0,
              .high = static_cast<double>(bagged.at(input)),
              .ascent = shape.back().evaluate(sizes)};
    }
    if (searched.contains(input) && !shape.empty()) draw.ascent = shape.back().evaluate(sizes);
    if (!extents.contains(input)) continue;
    const double largest = std::exp2(8. * static_cast<double>(size_of(dtype)) - 1) - 1;
    draw = {0, std::clamp(static_cast<double>(extents.at(input) - 1), 0., largest), true};
  }
  return draws;
}

std::vector<Draw> draws_for(const Region& region, const Bindings& sizes) {
  std::vector<Draw> draws = draws_for(region.graph, sizes);
  for (size_t i = 0; i < draws.size(); ++i) {
    const auto& [dtype, shape] = region.graph[region.graph.inputs[i]].type;
    std::optional<double> bound = recurrent_scale(region, region.graph.inputs[i]);
    if (!bound) bound = sums_scale(region.graph, region.graph.inputs[i], sizes);
    if (bound) {
      draws[i] = {-*bound, *bound};
      continue;
    }
    if (region.inputs[i] != Storage::weight || shape.size() < 2 || !is_float(dtype)) continue;
    const int64_t fan_in = element_count(std::span(shape).subspan(1)).value();
    const double scale = std::min(1., 3 / std::sqrt(static_cast<double>(fan_in)));
    draws[i] = {-scale, scale};
  }
  return draws;
}

std::string random_bytes(DType dtype, int64_t count, const Draw& draw,
                         std::minstd_rand& generator) {
  std::string bytes(count * size_of(dtype), '\0');
  const auto element = [&]<class T>(T, int64_t i) {
    const double share = draw.ascent > 0
                             ? static_cast<double>(i) / static_cast<double>(draw.ascent)
                             : static_cast<double>(generator()) / std::minstd_rand::modulus;
    if constexpr (std::is_same_v<T, bool>) {
      return share > kShareOfFalse;
    } else if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(draw.low + std::floor(share * (draw.high - draw.low + 1)));
    } else {
      return T(static_cast<float>(draw.low + share * (draw.high - draw.low)));
    }
  };
  with_type(dtype, [&]<class T>(T type) {
    for (int64_t i = 0; i < count; ++i) {
      const T value = element(type, i);
      std::memcpy(&bytes[i * sizeof(T)], &value, sizeof(T));
    }
  });
  return bytes;
}

}  // namespace cupola
