#include "passes/pad_to_bounds.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "fuse/program.h"
#include "ir/analysis.h"
#include "ir/rewrite.h"
#include "passes/counts.h"

namespace cupola {
namespace {

/// A padded value may have this many elements, or kMostGrowth times those of the largest plain one.
/// Beyond that lies work on all pairs of rows, of which the model expects to keep a few.
constexpr double kFewElements = 1 << 27, kMostGrowth = 8;
/// With fewer elements, to skip the padding saves less than it takes to wait for the count.
constexpr int64_t kWorthSkipping = 1 << 20;

Shape without_ones(Shape shape) {
  std::erase(shape, Expr(1));
  return shape;
}

class Padder {
 public:
  explicit Padder(const Graph& graph) : graph_(graph), b_(result_), counts_(b_) {}

  Graph run(const Bindings& sizes) && {
    for (const Node& node : graph_.nodes) {
      b_.origin = node.origin;
      // Bounds are not exact, so what an op makes of them may be a little more or less.
      const Value value = padded(node);
      mapped_.push_back(b_.pad(value, counts_.most(node.type.shape)));
    }
    refuse_if_huge(sizes);
    for (Value output : graph_.outputs) result_.outputs.push_back(packed(output, sizes));
    return without_dead_code(result_);
  }

 private:
  [[nodiscard]] const Shape& shape_of(Value old) const { return graph_[old].type.shape; }

  Value padded(const Node& node) {
    Values operands;
    bool varies = counts_.varies(node.type.shape);
    for (Value old : node.operands) {
      operands.push_back(mapped_[old]);
      varies |= counts_.varies(shape_of(old));
    }
    const bool has_varying_attribute = std::ranges::any_of(node.attributes, [&](const auto& entry) {
      const auto* sizes = std::get_if<Shape>(&entry.second);
      return sizes && counts_.varies(*sizes);
    });
    if (node.op == Op::prefix) return prefix(node);
    if (!varies && !has_varying_attribute) return b_.clone(node, operands);
    if (node.op == Op::size) return counts_.compute(node.sizes("of")[0], node.type.shape);
    if (category(node.op) == Category::view) return view(node);
    require<UnsupportedError>(node.op != Op::launch, "a Triton kernel on a size from data");
    require<UnsupportedError>(!has_varying_attribute, "a window that depends on data");

    const auto mask = [&](int i, const Ints& axes, Op combine) {
      operands[i] = masked(node.operands[i], axes, identity(combine, b_.dtype(operands[i])));
    };
    const auto axes_from = [&](int i, int first) {
      const Ints all = identity_order(b_.type(operands[i]).rank());
      return Ints(all.begin() + first, all.end());
    };
    switch (node.op) {
      case Op::concat: return concat(node, operands);
      case Op::gather: return gather(node, operands);
      case Op::scatter: return scatter(node, operands);
      case Op::attention: return attention(node, operands);
      case Op::compact: mask(0, {0}, Op::add); break;
      case Op::sort: operands[0] = sorting_last(node); break;
      case Op::search: expect_fixed(node, {b_.type(operands[0]).rank() - 1}); break;
      case Op::bag:
        expect_fixed(node, {0, 1});
        operands[2] = closed_offsets(node);
        break;
      case Op::reduce: mask(0, node.ints("axes"), parse_op(node.text("combine"))); break;
      case Op::softmax: mask(0, node.ints("axes"), Op::max); break;
      case Op::pool:
        mask(0, axes_from(0, 1), node.text("combine") == "add" ? Op::add : Op::max);
        if (node.text("combine") != "argmax") break;
        // Positions would count the padding of each line.
        for (int64_t axis = 2; axis + 1 < node.type.rank(); ++axis) expect_fixed(node, {axis});
        break;
      case Op::resample:
        mask(0, axes_from(0, 1), Op::add);
        for (int i = 1; i < std::ssize(operands); i += 2) mask(i, {1}, Op::max);
        break;
      case Op::matmul:
        for (int i : {0, 1}) mask(i, {b_.type(operands[i]).rank() - 1}, Op::add);
        break;
      case Op::routed:
        require<UnsupportedError>(!counts_.varies(shape_of(node.operands[1])),
                                  "experts whose size depends on data");
        mask(2, {0}, Op::add);
        break;
      case Op::convolution:
        for (int i : {0, 1}) mask(i, axes_from(i, 1), Op::add);
        require<UnsupportedError>(
            node.integer("groups") == 1 || !counts_.varies(shape_of(node.operands[1])),
            "groups whose size depends on data");
        break;
      case Op::recurrence: expect_fixed(node, {0}); break;
      case Op::fourier:
      case Op::layer_norm:
      case Op::rms_norm: expect_fixed(node, node.ints("axes")); break;
      case Op::roi_align: expect_fixed(node, {1, 2}); break;
      default: break;  // No real element of the result depends on a later one of an operand.
    }
    return clone(node, operands);
  }

  Value clone(Node node, Values operands) {
    node.type.shape = counts_.most(node.type.shape);
    return b_.clone(node, std::move(operands));
  }

  void expect_fixed(const Node& node, const Ints& axes) const {
    for (int64_t axis : axes) {
      require<UnsupportedError>(!counts_.varies(shape_of(node.operands[0])[axis]),
                                "{} along an axis whose size depends on data", node.op);
    }
  }

  /// Whether each of the `positions` lies within its size, at each element of `shape`.
  Value within(const Shape& positions, const Shape& sizes, const Shape& shape) {
    Expr room = 1;
    for (size_t i = 0; i < positions.size(); ++i) {
      room = min(room, min(positions[i] + 1, sizes[i] - positions[i]));
    }
    return b_.add(Op::lt, {counts_.compute(0, shape), counts_.compute(room, shape)});
  }

  /// Which elements of `shape` are no padding along `axes`. Nothing if all.
  std::optional<Value> real_along(const Shape& shape, const Ints& axes) {
    std::optional<Value> real;
    for (int64_t axis : axes) {
      if (!counts_.varies(shape[axis])) continue;
      const Value at = b_.add(Op::iota, {}, {{"axis", axis}}, {DType::i64, counts_.most(shape)});
      const Value here = b_.add(Op::lt, {at, counts_.compute(shape[axis], shape)});
      real = real ? b_.add(Op::bit_and, {*real, here}) : here;
    }
    return real;
  }

  std::optional<Value> real_in(const Shape& shape) {
    return real_along(shape, identity_order(static_cast<int>(shape.size())));
  }

  /// `x` where `condition` holds, if there is one, and `other` elsewhere.
  Value select(std::optional<Value> condition, Value x, Scalar other) {
    if (!condition) return x;
    const Attribute value = std::visit([](auto number) { return Attribute(number); }, other);
    return b_.add(Op::where,
                  {*condition, x, b_.add(Op::literal, {}, {{"value", value}}, b_.type(x))});
  }

  /// With `fill` in the padding along `axes`.
  Value masked(Value old, const Ints& axes, Scalar fill) {
    return select(real_along(shape_of(old), axes), mapped_[old], fill);
  }

  Value clamp(Value x, Expr high) {
    const auto throughout = [&](Expr size) { return counts_.compute(size, b_.shape(x)); };
    return b_.add(Op::max, {b_.add(Op::min, {x, throughout(high)}), throughout(0)});
  }

  /// `x[source]` at each element of `shape`. A position outside `x` reads the nearest.
  Value read(Value x, const Shape& source, const Shape& shape) {
    if (source.empty()) return b_.broadcast(x, counts_.most(shape));
    Shape filled;
    for (Expr size : b_.shape(x)) filled.push_back(max(size, 1));
    Values operands{b_.pad(x, filled)};
    for (size_t axis = 0; axis < source.size(); ++axis) {
      operands.push_back(clamp(counts_.compute(source[axis], shape), filled[axis] - 1));
    }
    return b_.add(Op::gather, operands);
  }

  Value prefix(const Node& node) {
    const Expr bound = b_.shape(mapped_[node.operands[0]])[0];
    counts_.define(node.type.shape[0], clamp(mapped_[node.operands[1]], bound), bound);
    return mapped_[node.operands[0]];
  }

  /// Whether the same view of the padded operand has the real elements in their place.
  [[nodiscard]] bool keeps_corner(const Node& view) const {
    const Shape &from = shape_of(view.operands[0]), &to = view.type.shape;
    switch (view.op) {
      case Op::reshape: return only_regroups(without_ones(from), without_ones(to));
      case Op::pad: return !counts_.varies(view.sizes("low"));
      case Op::slice:
        for (size_t i = 0; i < to.size(); ++i) {
          const Expr start = view.sizes("starts")[i], step = view.sizes("steps")[i];
          if (!counts_.varies(Shape{from[i], to[i], start})) continue;
          const Expr last = start + (counts_.most(to[i]) - 1) * step;
          if (counts_.varies(last) || step.value() < 0 || !is_less(last, counts_.most(from[i]))) {
            return false;
          }
        }
        return true;
      case Op::unfold:
        return !counts_.varies(std::span(from).subspan(1, from.size() - 2)) &&
               !counts_.varies(std::span(to).subspan(1, to.size() - 2));
      default: return true;
    }
  }

  /// Whether, of the axes that a reshape merges or splits, just the outermost can vary.
  [[nodiscard]] bool only_regroups(std::span<const Expr> from, std::span<const Expr> to) const {
    while (!from.empty() && !to.empty() && from.front() == to.front()) {
      from = from.subspan(1), to = to.subspan(1);
    }
    while (!from.empty() && !to.empty() && from.back() == to.back()) {
      from = from.first(from.size() - 1), to = to.first(to.size() - 1);
    }
    return element_count(counts_.most(from)) == element_count(counts_.most(to)) &&
           (from.empty() || !counts_.varies(from.subspan(1))) &&
           (to.empty() || !counts_.varies(to.subspan(1)));
  }

  Value view(const Node& node) {
    const Value old = node.operands[0];
    const Shape &from = shape_of(old), &to = node.type.shape;
    const Scalar zero = identity(Op::add, node.type.dtype);
    if (keeps_corner(node)) {
      const bool shows_zeros = node.op == Op::pad;
      return clone(node, {select(shows_zeros ? real_in(from) : std::nullopt, mapped_[old], zero)});
    }
    const Shape source = view_source(graph_, node, Counts::coordinates(to));
    const Value x = read(mapped_[old], source, to);
    return node.op == Op::pad ? select(within(source, from, to), x, zero) : x;
  }

  /// Joins the padded parts, and reads past the padding between them.
  Value concat(const Node& node, const Values& parts) {
    const int64_t axis = node.integer("axis");
    const Shape at = Counts::coordinates(node.type.shape);
    Shape source = at;
    Expr end = 0;
    for (Value part : std::span(node.operands).first(parts.size() - 1)) {
      const Expr size = shape_of(part)[axis];
      end = end + size;
      const Expr is_past = min(max(at[axis] - end + 1, 0), 1);
      source[axis] = source[axis] + is_past * (counts_.most(size) - size);
    }
    const Value joined = clone(node, parts);
    return source == at ? joined : read(joined, source, node.type.shape);
  }

  /// The index of a gather or scatter along `axis`. Where it points into padding it is made to
  /// fault, as it would in eager, and where it is itself padding it is `spare`, and never faults.
  Value checked_index(const Node& node, size_t axis, Expr spare) {
    const Value old = node.operands[1 + axis];
    const Shape& shape = shape_of(old);
    const Expr size = shape_of(node.operands[0])[axis];
    Value index = mapped_[old];
    const bool is_coordinate =
        graph_[old].op == Op::iota && shape[graph_[old].integer("axis")] == size;
    if (is_coordinate && spare == 0) return index;
    if (counts_.varies(size) || spare != 0) {
      index = select(b_.add(Op::lt, {index, counts_.compute(size, shape)}), index, int64_t{-1});
    }
    const std::optional<Value> real = real_in(shape);
    return real ? b_.add(Op::where, {*real, index, counts_.compute(spare, shape)}) : index;
  }

  Value gather(const Node& node, Values operands) {
    for (size_t i = 1; i < operands.size(); ++i) operands[i] = checked_index(node, i - 1, 0);
    return clone(node, operands);
  }

  /// The padding among the updates goes to a spare row.
  Value scatter(const Node& node, Values operands) {
    Expr spare = 0;
    if (counts_.varies(shape_of(node.operands.back()))) {
      Shape longer = b_.shape(operands[0]);
      spare = longer[0];
      longer[0] = spare + 1;
      operands[0] = b_.pad(operands[0], longer);
    }
    for (size_t i = 1; i + 1 < operands.size(); ++i) {
      operands[i] = checked_index(node, i - 1, i == 1 ? spare : 0);
    }
    return clone(node, operands);
  }

  /// Keys whose padding sorts last. It loses a tie too, as the sort is stable.
  Value sorting_last(const Node& sort) {
    const Type& keys = graph_[sort.operands[0]].type;
    const Scalar last = sort.integer("descending") != 0 ? identity(Op::max, keys.dtype)
                        : is_float(keys.dtype)          ? Scalar(NAN)
                                                        : identity(Op::min, keys.dtype);
    return masked(sort.operands[0], {keys.rank() - 1}, last);
  }

  /// Offsets that end the last real bag at the last real id. The bags after it are empty. The front
  /// end gives a bag one table.
  Value closed_offsets(const Node& bag) {
    const Value old = bag.operands[2];
    const Shape all{counts_.most(bag.type.shape[0]) + 1};
    const Value given = b_.pad(mapped_[old], all);
    const Value end = b_.cast(counts_.compute(shape_of(bag.operands[1])[0], all), b_.dtype(given));
    return b_.add(Op::where, {within(Counts::coordinates(all), shape_of(old), all), given, end});
  }

  /// The front end gives an attention one mask at most, which is a boolean or a bias.
  Value attention(const Node& node, Values operands) {
    const Shape &q = shape_of(node.operands[0]), &k = shape_of(node.operands[1]);
    require<UnsupportedError>(!counts_.varies(q[2]), "a number of heads that depends on data");
    const std::optional<Value> real = real_along({q[0], q[2], q[1], k[1]}, {3});
    if (!real) return clone(node, operands);
    for (int i : {1, 2}) operands[i] = masked(node.operands[i], {1}, 0.);
    if (operands.size() == 3) operands.push_back(b_.literal(1, b_.type(*real)));
    operands[3] = select(real, operands[3], identity(Op::max, b_.dtype(operands[3])));
    return clone(node, operands);
  }

  /// An output, with no padding between its real elements.
  Value packed(Value old, const Bindings& sizes) {
    const Shape& shape = shape_of(old);
    const Shape axes = without_ones(shape);
    if (axes.empty() || !counts_.varies(std::span(axes).subspan(1))) return blanked(old, sizes);
    const Shape flat{element_count(b_.shape(mapped_[old]))};
    const Value x = read(mapped_[old], unflatten(Counts::coordinates(flat)[0], shape), flat);
    return b_.reshape(x, b_.shape(mapped_[old]));
  }

  /// A large output that only moves elements then takes a time that follows its count.
  Value blanked(Value old, const Bindings& sizes) {
    const Value x = mapped_[old];
    const Node& source = graph_[look_through_views(graph_, old)];
    if (!counts_.varies(shape_of(old)) || category(source.op) != Category::movement ||
        source.op == Op::overwrite || b_.type(x).elements().evaluate(sizes) < kWorthSkipping) {
      return x;
    }
    Attributes attributes = b_[b_.literal(0, b_.type(x))].attributes;
    attributes["blank"] = int64_t{1};
    const Value blank = b_.add(Op::literal, {}, attributes, b_.type(x));
    return b_.add(Op::where, {*real_in(shape_of(old)), x, blank});
  }

  void refuse_if_huge(const Bindings& sizes) const {
    double plain = 0, padded = 0;
    for (const Node& node : graph_.nodes) {
      double elements = 1;
      for (int64_t size : evaluate(counts_.most(node.type.shape), sizes)) elements *= double(size);
      double& largest = counts_.varies(node.type.shape) ? padded : plain;
      largest = std::max(largest, elements);
    }
    require<UnsupportedError>(padded <= std::max(kFewElements, kMostGrowth * plain),
                              "a size that depends on data, and at its bound makes a tensor of "
                              "{:.0f} elements: bound it with torch._check",
                              padded);
  }

  const Graph& graph_;
  Graph result_;
  Builder b_;
  Counts counts_;
  Values mapped_;
};

}  // namespace

Graph pad_to_bounds(const Graph& graph, const Bindings& sizes) { return Padder(graph).run(sizes); }

}  // namespace cupola
