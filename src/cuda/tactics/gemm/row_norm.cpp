#include "cuda/tactics/gemm/row_norm.h"

#include <algorithm>

namespace cupola::cuda {
namespace {

class Matcher {
 public:
  Matcher(const Emitter& emitter, Expr depth)
      : emitter_(emitter), graph_(emitter.graph()), depth_(depth) {}

  [[nodiscard]] std::optional<RowNorm> match(Value value) const {
    RowNorm norm{};
    while (true) {
      const Node& node = graph_[value = plain(value)];
      if (node.op != Op::add && node.op != Op::mul) return std::nullopt;
      const size_t side =
          is_vector(emitter_, node.operands[0], depth_) || by_row(node.operands[0]) ? 0 : 1;
      const Value other = node.operands[side];
      value = node.operands[1 - side];
      if (is_vector(emitter_, other, depth_)) {
        norm.affine.emplace_back(node.op, look_through_views(graph_, other));
        continue;
      }
      if (node.op != Op::mul || !by_row(other)) return std::nullopt;
      norm.scale = *by_row(other);
      return match_moments(value, norm) && is_of_moments(norm) ? std::optional(norm) : std::nullopt;
    }
  }

 private:
  /// Skips casts between floats, and reshapes that keep the rows.
  [[nodiscard]] Value plain(Value value) const {
    return look_through(graph_, value, [&](const Node& node) {
      if (node.op != Op::cast && node.op != Op::reshape) return false;
      const Type& from = graph_[node.operands[0]].type;
      return is_float(from.dtype) && from.rank() > 0 && from.shape.back() == depth_;
    });
  }

  /// The float32 value for each row that `value` repeats along it.
  [[nodiscard]] std::optional<Value> by_row(Value value) const {
    const Node& node = graph_[value];
    if (node.op != Op::broadcast || node.type.dtype != DType::f32) return std::nullopt;
    Shape column = node.type.shape;
    column.back() = 1;
    return graph_[node.operands[0]].type.shape == column ? std::optional(node.operands[0])
                                                         : std::nullopt;
  }

  /// What `value` is the float32 sum of, along the rows.
  [[nodiscard]] std::optional<Value> summand(Value value) const {
    const Node& node = graph_[value];
    const bool is_sum = node.op == Op::reduce && node.text("combine") == "add" &&
                        node.type.dtype == DType::f32 &&
                        node.ints("axes") == Ints{node.type.rank() - 1};
    return is_sum ? std::optional(node.operands[0]) : std::nullopt;
  }

  [[nodiscard]] bool is_depth(Value value) const {
    const Node& node =
        graph_[look_through(graph_, value, [](const Node& n) { return n.op == Op::cast; })];
    return node.op == Op::size ? node.sizes("of")[0] == depth_
                               : node.is_literal(static_cast<double>(depth_.value()));
  }

  /// Checks that the region's only reductions are the moments that the kernel takes.
  bool match_moments(Value centred, RowNorm& norm) const {
    Value wide = centred;
    if (const Node& difference = graph_[centred]; difference.op == Op::sub) {
      wide = difference.operands[0];
      norm.mean = by_row(difference.operands[1]);
      if (!norm.mean) return false;
      const Node& mean = graph_[*norm.mean];
      if (mean.op != Op::div || summand(mean.operands[0]) != wide || !is_depth(mean.operands[1])) {
        return false;
      }
      norm.sum = mean.operands[0];
    }
    if (graph_[wide].op != Op::cast) return false;
    norm.x = graph_[wide].operands[0];

    Values others;
    for (Value value = 0; value < graph_.size(); ++value) {
      if (graph_[value].op == Op::reduce && value != norm.sum) others.push_back(value);
    }
    const std::optional<Value> square = others.size() == 1 ? summand(others[0]) : std::nullopt;
    if (!square) return false;
    norm.squares = others[0];
    return graph_[*square].op == Op::mul && graph_[*square].operands == Values{centred, centred};
  }

  /// Whether the scale follows from its row's moments alone.
  [[nodiscard]] bool is_of_moments(const RowNorm& norm) const {
    const auto [work, leaves] = scale_of(graph_, norm);
    return std::ranges::all_of(leaves, [&](Value v) { return graph_[v].op == Op::reduce; }) &&
           std::ranges::all_of(work.nodes, [&](const Node& node) {
             return node.op != Op::iota && category(node.op) != Category::anchor &&
                    (category(node.op) != Category::view || node.op == Op::broadcast);
           });
  }

  const Emitter& emitter_;
  const Graph& graph_;
  Expr depth_;
};

}  // namespace

std::optional<RowNorm> find_row_norm(const Emitter& emitter, Value matmul) {
  const Graph& graph = emitter.graph();
  const Node& node = graph[matmul];
  if (node.op != Op::matmul) return std::nullopt;
  const auto& [dtype, matrix] = graph[node.operands[1]].type;
  if (!is_half(dtype) || matrix.size() != 2 || !emitter.is_weight(node.operands[1]) ||
      !is_multiple(matrix[1], chunk_of(dtype))) {
    return std::nullopt;
  }
  std::optional<RowNorm> norm = Matcher(emitter, matrix[1]).match(node.operands[0]);
  return norm && graph[norm->x].type.dtype == dtype ? norm : std::nullopt;
}

bool is_vector(const Emitter& emitter, Value value, Expr length) {
  const Graph& graph = emitter.graph();
  const Value source = look_through_views(graph, value);
  const auto view = strided_view(graph, value, [&](Value v) { return v == source; });
  return is_channel_constant(emitter, value) && graph[source].op != Op::literal &&
         graph[source].type.elements() == length && view && view->strides.back() == 1;
}

Subgraph scale_of(const Graph& graph, const FoldedNorm& norm) {
  return extract(graph, {norm.scale},
                 [&](Value v) { return graph[v].op == Op::input || graph[v].op == Op::reduce; });
}

}  // namespace cupola::cuda
