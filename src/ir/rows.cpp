// Follows the batch through a graph. Each value is shared by all rows, or divided among them along
// one axis, or mixed. An op that has no rule here mixes.

#include "ir/rows.h"

#include <algorithm>

#include "ir/analysis.h"
#include "ir/edit.h"
#include "ir/rewrite.h"

namespace cupola {
namespace {

/// How a value's elements belong to the rows of the batch.
struct Rows {
  enum class Kind : uint8_t { shared, divided, mixed };

  Kind kind = Kind::shared;
  /// Coordinate `c` on this axis belongs to row `c / run % batch`. With no `run`, the value is the
  /// same all along the axis, so it can be divided in any way.
  int axis = 0;
  std::optional<Expr> run = {};
  /// Set if the value is its own coordinate on an axis of this size. That differs from a call of
  /// one row, so the value is good only as an index into such an axis.
  std::optional<Expr> counts = {};

  [[nodiscard]] bool is_divided() const { return kind == Kind::divided; }
};

class RowAnalysis {
 public:
  RowAnalysis(const Graph& graph, Expr batch) : graph_(graph), batch_(batch) {
    for (const Node& node : graph.nodes) rows_.push_back(infer(node));
  }

  [[nodiscard]] bool leads_with_rows(Value value) const {
    const Rows& rows = rows_[value];
    return rows.is_divided() && !rows.counts && rows.axis == 0 &&
           graph_[value].type.shape[0] == batch_;
  }

 private:
  [[nodiscard]] static Rows mixed() { return {Rows::Kind::mixed}; }
  [[nodiscard]] bool varies(Expr size) const { return size.depends_on(batch_); }
  [[nodiscard]] const Rows& operand(const Node& node, size_t i) const {
    return rows_[node.operands[i]];
  }

  /// Whether `size` is a fixed number of whole rounds through the batch.
  [[nodiscard]] bool is_whole(Expr size, Expr run) const {
    return !varies(run) && is_multiple(size, batch_ * run) && !varies(size / (batch_ * run));
  }

  [[nodiscard]] Rows infer(const Node& node) const {
    if (is_wrapped_count(node)) return operand(node, 2);
    const Shape& shape = node.type.shape;
    const auto is_varying = [&](Expr size) { return varies(size); };
    const auto is = [&](Rows::Kind kind) {
      return [this, kind](Value value) { return rows_[value].kind == kind; };
    };
    if (std::ranges::any_of(node.operands, is(Rows::Kind::mixed)) || reads_batch_size(node)) {
      return mixed();
    }
    const bool has_rows = std::ranges::any_of(node.operands, is(Rows::Kind::divided));
    const auto varying = std::ranges::count_if(shape, is_varying);
    if (varying == 0 && !has_rows && node.op != Op::input) return {};
    if (varying != 1) return mixed();

    const int axis = static_cast<int>(std::ranges::find_if(shape, is_varying) - shape.begin());
    const Rows rows = has_rows ? carry(node, axis) : originate(node, axis);
    return is_whole(shape[axis], rows.run.value_or(1)) ? rows : mixed();
  }

  /// A slice's start on the divided axis is checked where that is carried.
  [[nodiscard]] bool reads_batch_size(const Node& node) const {
    for (const auto& [name, attribute] : node.attributes) {
      const auto* sizes = std::get_if<Shape>(&attribute);
      for (int i = 0; sizes && i < std::ssize(*sizes); ++i) {
        const bool is_start = node.op == Op::slice && name == "starts" &&
                              operand(node, 0).is_divided() && operand(node, 0).axis == i;
        if (varies((*sizes)[i]) && !is_start) return true;
      }
    }
    return false;
  }

  /// `where(i < 0, ..., i)` of a count, which is how a lowering lets an index be negative.
  [[nodiscard]] bool is_wrapped_count(const Node& node) const {
    if (node.op != Op::where || !operand(node, 2).counts) return false;
    const Node& test = graph_[look_through_unpadded_views(node.operands[0])];
    return test.op == Op::lt && operand(test, 0).counts &&
           graph_[look_through_unpadded_views(test.operands[1])].is_literal(0);
  }

  [[nodiscard]] Value look_through_unpadded_views(Value value) const {
    return look_through(graph_, value, [](const Node& node) {
      return category(node.op) == Category::view && node.op != Op::pad;
    });
  }

  /// For a node whose operands are all shared.
  [[nodiscard]] Rows originate(const Node& node, int axis) const {
    const Expr size = node.type.shape[axis];
    switch (node.op) {
      case Op::input:
        return axis == 0 && size == batch_ ? Rows{Rows::Kind::divided, 0, 1} : mixed();
      case Op::iota:
        if (node.integer("axis") == axis) return {Rows::Kind::divided, axis, size / batch_, size};
        [[fallthrough]];
      case Op::literal:
      case Op::size:
      case Op::broadcast: return {Rows::Kind::divided, axis};
      default: return mixed();
    }
  }

  [[nodiscard]] Rows carry(const Node& node, int axis) const {
    if (node.op == Op::reshape) return reshaped(node, axis);
    const bool is_indexed = node.op == Op::gather || node.op == Op::scatter;
    // The index that keeps each row to its own part of the tensor that is indexed.
    const size_t own_index = is_indexed && operand(node, 0).is_divided() ? 1 + operand(node, 0).axis
                                                                         : node.operands.size();
    const bool moves =
        (category(node.op) == Category::view && node.op != Op::pad) || node.op == Op::copy;
    Rows result{Rows::Kind::divided, axis};
    for (size_t i = is_indexed ? 1 : 0; i < node.operands.size(); ++i) {
      const Rows& rows = operand(node, i);
      if (!rows.is_divided()) continue;
      if (rows.counts && !moves && i != own_index) return mixed();
      if (!is_indexed && !keeps_apart(node, i, axis)) return mixed();
      if (rows.run && result.run && rows.run != result.run) return mixed();
      if (rows.run) result.run = rows.run;
      if (moves) result.counts = rows.counts;
    }
    if (is_indexed) return indexed(node, result);
    if (node.op == Op::concat && node.integer("axis") == axis) {
      result.run = result.run.value_or(1);
      for (Value part : node.operands) {
        const bool fits = rows_[part].is_divided() && is_whole(shape_of(part)[axis], *result.run);
        if (!fits) return mixed();
      }
    }
    return result;
  }

  [[nodiscard]] const Shape& shape_of(Value value) const { return graph_[value].type.shape; }

  /// A reshape keeps the distance in memory from one row to the next.
  [[nodiscard]] Rows reshaped(const Node& node, int axis) const {
    Rows rows = operand(node, 0);
    const Shape &from = shape_of(node.operands[0]), &to = node.type.shape;
    const Expr run = rows.run.value_or(from[rows.axis] / batch_);
    const Expr distance = run * dense_strides(from)[rows.axis], stride = dense_strides(to)[axis];
    if (!is_multiple(distance, stride)) return mixed();
    return {Rows::Kind::divided, axis, distance / stride, rows.counts};
  }

  /// `indices` is how the indices, and a scatter's updates, are divided.
  [[nodiscard]] Rows indexed(const Node& node, const Rows& indices) const {
    const Rows& source = operand(node, 0);
    if (!source.is_divided()) return node.op == Op::gather ? indices : mixed();
    const Expr size = shape_of(node.operands[0])[source.axis], run = size / batch_;
    if (source.counts || source.run.value_or(run) != run ||
        operand(node, 1 + source.axis).counts != size) {
      return mixed();
    }
    return node.op == Op::gather ? indices : Rows{Rows::Kind::divided, source.axis, run};
  }

  /// Whether the divided axis of operand `i` becomes the result's `axis`, coordinate for
  /// coordinate.
  [[nodiscard]] bool keeps_apart(const Node& node, size_t i, int axis) const {
    const Rows& rows = operand(node, i);
    const int rank = graph_[node.operands[i]].type.rank();
    if (node.op == Op::permute) return true;
    if (node.op == Op::matmul) return rows.axis < rank - 1;
    const bool is_same_size = shape_of(node.operands[i])[rows.axis] == node.type.shape[axis];
    // Heads are as far apart as batches. A mask has them on its second axis.
    if (node.op == Op::attention && axis == 2) return is_same_size && rows.axis == (i < 3 ? 2 : 1);
    if (rows.axis != axis) return false;
    switch (node.op) {
      case Op::concat: return true;
      case Op::broadcast: return is_same_size;
      case Op::slice:
        return node.sizes("steps")[axis] == 1 &&
               is_whole(node.sizes("starts")[axis], rows.run.value_or(1));
      case Op::pad: return is_same_size && node.sizes("low")[axis] == 0;
      case Op::reduce:
      case Op::softmax:
      case Op::layer_norm:
      case Op::fourier:
      case Op::rms_norm: return std::ranges::count(node.ints("axes"), axis) == 0;
      case Op::recurrence: return axis == 1 && (i == 0 || i == 3);
      case Op::routed: return axis == 0 && i != 1;
      case Op::scan: return node.integer("axis") != axis;
      case Op::sort: return axis < rank - 1;
      case Op::search: return i == 1 || axis < rank - 1;
      case Op::unfold:
      case Op::pool:
      case Op::resample:
      case Op::attention: return axis == 0;
      case Op::convolution: return axis == 0 && i == 0;
      default: return category(node.op) == Category::scalar || node.op == Op::overwrite;
    }
  }

  const Graph& graph_;
  Expr batch_;
  std::vector<Rows> rows_;
};

/// What an attention's edit does with its terms and with positions, it would as a bias too.
Graph with_open_edits(const Graph& graph) {
  return rewrite(graph, [](Rewriter& b, const Node& node) -> std::optional<Value> {
    if (node.op != Op::attention) return std::nullopt;
    const Masking masking = Masking::of(b.graph(), node);
    if (!masking.edit) return std::nullopt;
    const Value products = b.literal(0, products_type(*masking.edit));
    const Node biased = with_edit_as_bias(b, masking, products).applied_to(node);
    return b.clone(biased, biased.operands);
  });
}

}  // namespace

bool has_independent_rows(const Graph& graph) {
  if (graph.inputs.empty() || graph[graph.inputs[0]].type.rank() == 0) return false;
  const Expr batch = graph[graph.inputs[0]].type.shape[0];
  if (batch.kind() != Expr::Kind::symbol) return false;
  const Graph open = with_open_edits(graph);
  const RowAnalysis analysis(open, batch);
  const auto leads_with_rows = [&](Value value) { return analysis.leads_with_rows(value); };
  return std::ranges::all_of(open.inputs, leads_with_rows) &&
         std::ranges::all_of(open.outputs, leads_with_rows);
}

}  // namespace cupola
