// From a region's graph to its scalar program. Each value is asked for at given coordinates, and
// asks its operands in turn, so views leave nothing behind but the positions of the loads.

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "fuse/program.h"
#include "fuse/rounding.h"
#include "ir/analysis.h"

namespace cupola {
namespace {

using Kind = Instruction::Kind;
using Guards = std::vector<Expr>;

bool sweeps_columns(const Node& node) { return is_head(node) && node.op != Op::scatter; }

Scalar zero(DType dtype) { return is_float(dtype) ? Scalar(0.0) : Scalar(int64_t{0}); }

/// The conditions for `coordinates` to lie in `shape`, less those that always hold.
Guards bounds(const Shape& coordinates, const Shape& shape) {
  Guards guards;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!is_less(-1, coordinates[axis])) guards.push_back(coordinates[axis]);
    if (!is_less(coordinates[axis], shape[axis])) {
      guards.push_back(shape[axis] - 1 - coordinates[axis]);
    }
  }
  return guards;
}

Shape joined(Shape a, const Shape& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

class Lowering {
 public:
  explicit Lowering(const Graph& graph) : graph_(graph) { choose_domain(); }

  Program run() && {
    for (Value input : graph_.inputs) program_.inputs.push_back(graph_[input].type.dtype);
    for (Value output : graph_.outputs) {
      const Type& type = graph_[output].type;
      program_.outputs.push_back(type.dtype);
      if (graph_[output].op == Op::scatter) {
        program_.stores.push_back(scatter(graph_[output]));
        continue;
      }
      const Shape& where = type.shape == row_shape_ ? row_coordinates_ : full_coordinates_;
      require(type.shape == row_shape_ || type.shape == full_shape_, "a region's outputs differ");
      program_.stores.push_back({at(output, where, {}), flatten(where, type.shape)});
    }
    if (const auto condition = condition_to_store()) {
      program_.is_needed = at(*condition, row_coordinates_, {});
    }
    return std::move(program_);
  }

 private:
  [[nodiscard]] const Shape& shape(Value value) const { return graph_[value].type.shape; }

  /// Of pointwise work whose one result is blank where that does not hold.
  [[nodiscard]] std::optional<Value> condition_to_store() const {
    const Node& result = graph_[graph_.outputs[0]];
    const bool applies = graph_.outputs.size() == 1 && program_.column_shape.empty() &&
                         result.op == Op::where && graph_[result.operands[2]].is_blank();
    return applies ? std::optional(result.operands[0]) : std::nullopt;
  }

  void choose_domain() {
    const auto head = std::ranges::find_if(graph_.nodes, sweeps_columns);
    Value written = graph_.outputs.at(0);
    if (graph_[written].op == Op::scatter) written = graph_[written].operands.back();
    row_shape_ = head == graph_.nodes.end() ? shape(written) : head->type.shape;
    program_.row_shape = full_shape_ = row_shape_;
    Ints axes;
    if (head != graph_.nodes.end()) {
      const Shape& last = shape(head->operands.back());
      switch (head->op) {
        case Op::matmul: program_.column_shape = {last.back()}; break;
        case Op::routed: program_.column_shape = {shape(head->operands[0])[1]}; break;
        case Op::convolution: program_.column_shape = {last.begin() + 1, last.end()}; break;
        case Op::pool: program_.column_shape = head->sizes("window"); break;
        case Op::resample:
          for (size_t i = 1; i < head->operands.size(); i += 2)
            program_.column_shape.push_back(shape(head->operands[i])[1]);
          break;
        case Op::reduce:
          full_shape_ = last;
          axes = head->ints("axes");
          for (int64_t axis : axes) program_.column_shape.push_back(last[axis]);
          break;
        default: fail("{} has no scalar program", head->op);
      }
    }
    program_.row = Expr::index("row", element_count(program_.row_shape));
    program_.column = Expr::index("column", element_count(program_.column_shape));
    full_coordinates_ = row_coordinates_ = unflatten(program_.row, program_.row_shape);
    column_coordinates_ = unflatten(program_.column, program_.column_shape);
    for (size_t i = 0; i < axes.size(); ++i) full_coordinates_[axes[i]] = column_coordinates_[i];
  }

  int emit(Instruction instruction) {
    program_.code.push_back(std::move(instruction));
    return static_cast<int>(program_.code.size()) - 1;
  }

  int apply(Op op, DType dtype, std::vector<int> operands) {
    return emit({Kind::apply, dtype, op, std::move(operands)});
  }

  int literal(Scalar value, DType dtype) {
    return emit({.kind = Kind::literal, .dtype = dtype, .literal = value});
  }

  int select(const Guards& guards, int inside, int outside) {
    if (guards.empty()) return inside;
    const int holds = emit({.kind = Kind::inside, .dtype = DType::boolean, .guards = guards});
    return apply(Op::where, program_.code[inside].dtype, {holds, inside, outside});
  }

  int rounded(int value) {
    const Instruction& from = program_.code[value];
    const bool exact = !is_half(from.dtype) || from.kind == Kind::load || from.op == Op::cast;
    return exact ? value : apply(Op::cast, from.dtype, {value});
  }

  /// The element of `value` at `where`. Its result is used only if `guards` hold, and if they do
  /// not, it touches no memory.
  int at(Value value, const Shape& where, const Guards& guards) {
    auto& known = known_[value];
    Shape key = joined(where, guards);
    const auto found = std::ranges::find(known, key, &std::pair<Shape, int>::first);
    if (found != known.end()) return found->second;
    const int result = compute(graph_[value], where, guards);
    known.emplace_back(std::move(key), result);
    return result;
  }

  /// As at(), but `fill` outside the value's shape.
  int padded(Value value, const Shape& where, const Guards& guards, Scalar fill) {
    const DType dtype = graph_[value].type.dtype;
    const Guards own = bounds(where, shape(value));
    const int inside = at(value, where, joined(guards, own));
    const bool fills_itself = program_.code[inside].kind == Kind::load && fill == zero(dtype);
    return fills_itself || own.empty() ? inside : select(own, inside, literal(fill, dtype));
  }

  int compute(const Node& node, const Shape& where, const Guards& guards) {
    const DType dtype = node.type.dtype;
    if (sweeps_columns(node)) {
      require(where == row_coordinates_, "{} is read outside its own row", node.op);
      if (node.op == Op::pool && node.text("combine") == "argmax") return argmax(node);
      const Op combine =
          node.attributes.contains("combine") ? parse_op(node.text("combine")) : Op::add;
      return emit({Kind::reduce, dtype, combine, {summand(node, combine)}});
    }
    switch (node.op) {
      case Op::input:
        return emit({.kind = Kind::load,
                     .dtype = dtype,
                     .buffer = static_cast<int>(node.integer("index")),
                     .position = flatten(where, node.type.shape),
                     .guards = guards});
      case Op::literal: return literal(node.scalar(), dtype);
      case Op::iota:
        return emit({.kind = Kind::index, .dtype = dtype, .position = where[node.integer("axis")]});
      case Op::size:
        return emit({.kind = Kind::index, .dtype = dtype, .position = node.sizes("of")[0]});
      case Op::pad:
        return padded(node.operands[0], view_source(graph_, node, where), guards, zero(dtype));
      case Op::concat: return concat(node, where, guards);
      case Op::gather: return gather(node, where, guards);
      case Op::nibbles: return nibble(node, where, guards);
      case Op::copy: return at(node.operands[0], where, guards);
      default: break;
    }
    if (category(node.op) == Category::view) {
      return at(node.operands[0], view_source(graph_, node, where), guards);
    }
    require(category(node.op) == Category::scalar, "{} has no scalar program", node.op);
    std::vector<int> operands;
    for (Value operand : node.operands) {
      const int result = at(operand, where, guards);
      operands.push_back(sees_rounding(node.op) ? rounded(result) : result);
    }
    return apply(node.op, dtype, std::move(operands));
  }

  /// A shift down from the top of the byte keeps the sign, if there is one.
  int nibble(const Node& node, Shape where, const Guards& guards) {
    const DType dtype = node.type.dtype;
    const Expr is_high = where.back() % 2;
    where.back() = where.back() / 2;
    const int byte = at(node.operands[0], where, guards), four = literal(int64_t{4}, dtype);
    const int on_top = select({is_high - 1}, byte, apply(Op::shift_left, dtype, {byte, four}));
    return apply(Op::shift_right, dtype, {on_top, four});
  }

  /// What one part of a concatenation would give.
  struct Part {
    int element;
    Expr coordinate;  ///< Within the part, so it is negative before that.
  };

  int concat(const Node& node, Shape where, const Guards& guards) {
    const int64_t axis = node.integer("axis");
    std::vector<Part> parts;
    for (Value part : node.operands) {
      const Expr size = shape(part)[axis];
      if (!is_less(where[axis], 0) && !is_less(size - 1, where[axis])) {
        const Guards own = bounds({where[axis]}, {size});
        parts.push_back({at(part, where, joined(guards, own)), where[axis]});
      }
      where[axis] = where[axis] - size;
    }
    return parts.empty() ? literal(zero(node.type.dtype), node.type.dtype) : pick(parts);
  }

  /// By halves, so that code with branches finds its part in a few steps.
  int pick(std::span<const Part> parts) {
    if (parts.size() == 1) return parts[0].element;
    const size_t half = parts.size() / 2;
    const int earlier = pick(parts.first(half)), later = pick(parts.subspan(half));
    return select({parts[half].coordinate}, later, earlier);
  }

  [[nodiscard]] bool is_within(int index, Expr size) const {
    const Instruction& given = program_.code[index];
    return given.kind == Kind::index && bounds({given.position}, {size}).empty();
  }

  /// The instruction `index` as a coordinate along an axis of `size`, checked if need be.
  Expr coordinate(int index, Expr size, const Guards& guards) {
    if (is_within(index, size)) return program_.code[index].position;
    const Expr bound = Expr::index(fmt::format("index{}", program_.code.size()), size);
    emit({.kind = Kind::bind,
          .dtype = DType::i64,
          .operands = {index},
          .position = bound,
          .guards = guards});
    return bound;
  }

  /// Whether the instruction `index` lies along an axis of `size`, and `so_far` holds. None stands
  /// for a condition that always holds.
  std::optional<int> and_within(std::optional<int> so_far, int index, Expr size) {
    if (is_within(index, size)) return so_far;
    const int end = emit({.kind = Kind::index, .dtype = DType::i64, .position = size});
    for (int test : {apply(Op::le, DType::boolean, {literal(int64_t{0}, DType::i64), index}),
                     apply(Op::lt, DType::boolean, {index, end})}) {
      so_far = so_far ? apply(Op::bit_and, DType::boolean, {*so_far, test}) : test;
    }
    return so_far;
  }

  Store scatter(const Node& node) {
    const Shape& to = node.type.shape;
    Shape destination;
    std::optional<int> is_inside;
    for (size_t axis = 0; axis < to.size(); ++axis) {
      const int index = at(node.operands[axis + 1], full_coordinates_, {});
      destination.push_back(coordinate(index, to[axis], {}));
      is_inside = and_within(is_inside, index, to[axis]);
    }
    const int condition = is_inside ? *is_inside : literal(int64_t{1}, DType::boolean);
    return {at(node.operands.back(), full_coordinates_, {}), flatten(destination, to),
            Store::Scatter{parse_op(node.text("combine")), condition}};
  }

  /// A GPU reports a fault only at a later call, so a float result shows it at once, as a NaN.
  int gather(const Node& node, const Shape& where, Guards guards) {
    const DType dtype = node.type.dtype;
    const Shape& from = shape(node.operands[0]);
    Shape source;
    std::optional<int> is_inside;
    for (size_t axis = 0; axis < from.size(); ++axis) {
      const int index = at(node.operands[axis + 1], where, guards);
      source.push_back(coordinate(index, from[axis], guards));
      if (is_float(dtype)) is_inside = and_within(is_inside, index, from[axis]);
    }
    for (Expr size : from) {
      if (size.range().min == 0) guards.push_back(size - 1);  // Clamping needs one element.
    }
    const int element = at(node.operands[0], source, guards);
    if (!is_inside) return element;
    return apply(Op::where, dtype, {*is_inside, element, literal(double{NAN}, dtype)});
  }

  /// Where the window of the current row reads for the current column, channels aside.
  [[nodiscard]] Shape window_source(const Node& node) const {
    Shape source = row_coordinates_;
    for (size_t i = 0; i + 2 < source.size(); ++i) {
      source[i + 1] = source[i + 1] * node.sizes("strides")[i] - node.sizes("padding")[i] +
                      column_coordinates_[i] * node.sizes("dilations")[i];
    }
    return source;
  }

  /// A second reduction finds the maximum again. NaNs rank below it, and backwards, so that the
  /// least rank is that of the last NaN, or else of the first maximum.
  int argmax(const Node& pool) {
    const Value x = pool.operands[0];
    const DType dtype = graph_[x].type.dtype;
    const Shape source = window_source(pool);
    const auto spatial = [](const Shape& all) { return std::span(all).subspan(1, all.size() - 2); };
    const int value = rounded(padded(x, source, {}, identity(Op::max, dtype)));
    const int best = emit({Kind::reduce, dtype, Op::max, {value}});
    const int position = emit({.kind = Kind::index,
                               .dtype = DType::i64,
                               .position = flatten(spatial(source), spatial(shape(x)))});
    const auto choose = [&](Op test, int a, int b, int then, int otherwise) {
      return apply(Op::where, DType::i64, {apply(test, DType::boolean, {a, b}), then, otherwise});
    };
    const auto flipped = [&](int rank) { return apply(Op::bit_not, DType::i64, {rank}); };
    const int none = literal(INT64_MAX, DType::i64), zero = literal(int64_t{0}, DType::i64);
    const int of_number = choose(Op::eq, value, best, position, none);
    const int rank = choose(Op::ne, value, value, flipped(position), of_number);
    const int least =
        emit({Kind::reduce, DType::i64, Op::min, {select(bounds(source, shape(x)), rank, none)}});
    const int found = choose(Op::lt, least, zero, flipped(least), least);
    return choose(Op::eq, least, none, literal(int64_t{-1}, DType::i64), found);
  }

  /// The current tap of a `resample`, weighted.
  int resampled(const Node& node) {
    const Value x = node.operands[0];
    const DType dtype = compute_type(node.type.dtype);
    Shape source = row_coordinates_;
    Guards has_pixels;
    std::optional<int> weight, is_inside;
    for (size_t axis = 1; axis + 1 < source.size(); ++axis) {
      const Value positions = node.operands[2 * axis - 1];
      Shape where(row_coordinates_.begin(), row_coordinates_.end() - 1);
      where.insert(where.begin() + 1, column_coordinates_[axis - 1]);
      for (size_t i = 0; i < where.size(); ++i) where[i] = shape(positions)[i] == 1 ? 0 : where[i];
      const int position = apply(Op::cast, DType::i64, {at(positions, where, {})});
      const int own = at(node.operands[2 * axis], where, {});
      const Expr size = shape(x)[axis];
      source[axis] = coordinate(position, size, {-1});  // A position outside is no fault.
      is_inside = and_within(is_inside, position, size);
      weight = weight ? apply(Op::mul, dtype, {*weight, own}) : own;
      if (size.range().min == 0) has_pixels.push_back(size - 1);
    }
    const int pixel = apply(Op::cast, dtype, {at(x, source, has_pixels)});
    const int term = apply(Op::mul, dtype, {pixel, weight.value()});
    return apply(Op::where, dtype, {is_inside.value(), term, literal(0., dtype)});
  }

  /// The current term of a `routed` product, which is NaN for an id out of range.
  int routed(const Node& node) {
    const DType dtype = node.type.dtype;
    const Value stack = node.operands[1];
    const Expr experts = shape(stack)[0], row = row_coordinates_[0], along = column_coordinates_[0];
    const int id = at(node.operands[2], {row}, {});
    const Guards has_experts = experts.range().min == 0 ? Guards{experts - 1} : Guards{};
    const Shape source{coordinate(id, experts, {}), row_coordinates_[1], along};
    const int term = apply(
        Op::mul, dtype, {at(node.operands[0], {row, along}, {}), at(stack, source, has_experts)});
    const std::optional<int> is_inside = and_within(std::nullopt, id, experts);
    if (!is_inside) return term;
    return apply(Op::where, dtype, {*is_inside, term, literal(double{NAN}, dtype)});
  }

  /// What the current column contributes to a reduction or an anchor.
  int summand(const Node& node, Op combine) {
    const DType dtype = node.type.dtype;
    const Value x = node.operands[0], y = node.operands.back();
    if (node.op == Op::reduce) return at(x, full_coordinates_, {});
    if (node.op == Op::pool) return padded(x, window_source(node), {}, identity(combine, dtype));
    if (node.op == Op::resample) return resampled(node);
    if (node.op == Op::routed) return routed(node);

    Shape in_x = row_coordinates_, in_y = joined({row_coordinates_.back()}, column_coordinates_);
    if (node.op == Op::matmul) {
      in_x.back() = column_coordinates_[0];
      if (shape(y).size() > 2) in_y = joined({in_x.begin(), in_x.end() - 2}, in_y);
    } else {
      const Expr group = in_y[0] / (shape(y)[0] / node.integer("groups"));
      in_x = window_source(node);
      in_x.back() = group * shape(y).back() + in_y.back();
    }
    std::vector factors{padded(x, in_x, {}, zero(dtype)), at(y, in_y, {})};
    if (is_narrow(graph_[x].type.dtype)) {
      for (int& factor : factors) factor = apply(Op::cast, dtype, {factor});
    }
    return apply(Op::mul, dtype, std::move(factors));
  }

  const Graph& graph_;
  Program program_;
  Shape row_shape_, full_shape_;  ///< The shapes of a value for each row, and for each column too.
  Shape row_coordinates_, column_coordinates_, full_coordinates_;
  std::map<Value, std::vector<std::pair<Shape, int>>> known_;
};

}  // namespace

bool has_program(const Graph& graph) {
  return std::ranges::none_of(graph.nodes, [](const Node& node) {
    return node.op == Op::attention || node.op == Op::recurrence || node.op == Op::fourier ||
           node.op == Op::scan || node.op == Op::compact || node.op == Op::sort ||
           node.op == Op::search || node.op == Op::bag || node.op == Op::nms ||
           node.op == Op::roi_align || node.op == Op::launch;
  });
}

Program lower(const Graph& graph) { return Lowering(graph).run(); }

}  // namespace cupola
