#include "ir/infer.h"

#include <algorithm>

#include "base/check.h"
#include "ir/bags.h"
#include "ir/cells.h"
#include "ir/edit.h"
#include "ir/fourier.h"
#include "ir/launch.h"
#include "ir/masking.h"
#include "ir/sorting.h"
#include "ir/weight_grid.h"

namespace cupola {
namespace {

bool is_position(DType dtype) { return dtype == DType::i32 || dtype == DType::i64; }

bool can_multiply(DType left, DType right) {
  if (is_fp8(left)) return is_fp8(right);
  return right == (is_int8(left) ? DType::i8 : left);
}

/// Nothing computes in FP8.
bool takes_fp8(const Node& node) {
  switch (node.op) {
    case Op::cast:
    case Op::quantize:
    case Op::unpack:
    case Op::copy:
    case Op::where:
    case Op::matmul:
    case Op::convolution: return true;
    case Op::scatter: return node.text("combine") == "copy";
    default:
      return category(node.op) == Category::view || category(node.op) == Category::movement ||
             info(node.op).typing == Typing::predicate;
  }
}

class Inference {
 public:
  Inference(const Graph& graph, const Node& node) : graph_(graph), node_(node) {}

  [[nodiscard]] Type result() const {
    for (int i = 0; i < count(); ++i) expect(!is_fp8(in(i).dtype) || takes_fp8(node_), "no FP8");
    switch (category(node_.op)) {
      case Category::leaf: return leaf();
      case Category::scalar: return scalar();
      case Category::view: return {in(0).dtype, view()};
      case Category::movement:
        if (node_.op == Op::overwrite) return overwrite();
        if (node_.op == Op::prefix) return prefix();
        if (node_.op == Op::nibbles) return nibbles();
        return {in(0).dtype, node_.op == Op::concat ? concat() : indexed(count())};
      case Category::reduction: return {in(0).dtype, reduced()};
      case Category::composite:
        expect(is_float(in(0).dtype) && reduced().size() == in(0).shape.size(), "a float");
        return in(0);
      case Category::anchor: break;
    }
    if (node_.op == Op::launch) return launch();
    if (node_.op == Op::written) return written();
    if (node_.op == Op::pool)
      return {node_.text("combine") == "argmax" ? DType::i64 : in(0).dtype, pool()};
    if (node_.op == Op::resample) return {in(0).dtype, resample()};
    if (node_.op == Op::recurrence) return recurrence();
    if (node_.op == Op::fourier) return fourier();
    if (node_.op == Op::scan) return scan();
    if (node_.op == Op::compact) return compact();
    if (node_.op == Op::sort) return sort();
    if (node_.op == Op::search) return search();
    if (node_.op == Op::bag) return bag();
    if (node_.op == Op::routed) return routed();
    if (node_.op == Op::scatter) return scatter();
    if (node_.op == Op::nms) return nms();
    if (node_.op == Op::roi_align) return roi_align();
    expect(count() > 1 && can_multiply(in(0).dtype, in(1).dtype),
           "operands of one dtype, integers of eight bits by signed ones, or FP8 by FP8");
    if (node_.op == Op::attention) return {in(0).dtype, attention()};
    return {product_type(in(0).dtype), node_.op == Op::matmul ? matmul() : convolution()};
  }

 private:
  [[nodiscard]] int count() const { return static_cast<int>(node_.operands.size()); }
  [[nodiscard]] const Type& in(int i) const { return graph_[node_.operands[i]].type; }
  [[nodiscard]] const Shape& declared() const { return node_.type.shape; }

  void expect(bool condition, std::string_view what) const {
    if (condition) return;
    std::vector<Type> types;
    for (Value operand : node_.operands) types.push_back(graph_[operand].type);
    fail("{} needs {}, but has operands {} and declares {} (from {})", node_.op, what, types,
         node_.type, node_.origin.source);
  }

  [[nodiscard]] int axis(int rank) const {
    const int64_t axis = node_.integer("axis");
    expect(0 <= axis && axis < rank, "an axis within its rank");
    return static_cast<int>(axis);
  }

  void expect_one_an_axis(std::initializer_list<std::string_view> names, int axes) const {
    for (auto name : names) expect(std::ssize(node_.sizes(name)) == axes, name);
  }

  [[nodiscard]] Type leaf() const {
    if (node_.op == Op::literal) (void)node_.scalar();
    if (node_.op == Op::iota) (void)axis(node_.type.rank());
    if (node_.op == Op::size) expect_one_an_axis({"of"}, 1);
    if (node_.op == Op::iota || node_.op == Op::size) expect(node_.type.dtype == DType::i64, "i64");
    return node_.type;
  }

  [[nodiscard]] Type scalar() const {
    const Type& last = in(count() - 1);
    for (int i = 0; i < count(); ++i) {
      const DType dtype = node_.op == Op::where && i == 0 ? DType::boolean : last.dtype;
      expect(in(i).dtype == dtype && in(i).shape == last.shape, "explicit casts and broadcasts");
    }
    const Typing typing = info(node_.op).typing;
    expect(typing != Typing::floating || is_float(last.dtype), "floats");
    expect(typing != Typing::integral || !is_float(last.dtype), "integers");
    const DType given = last.dtype, named = node_.type.dtype;
    expect(node_.op != Op::quantize || (is_float(given) && is_narrow(named)), "floats to narrow");
    expect(node_.op != Op::unpack || (is_narrow(given) && is_float(named)), "narrow to floats");
    if (node_.op == Op::cast || node_.op == Op::quantize || node_.op == Op::unpack) {
      return {named, last.shape};
    }
    return {typing == Typing::predicate ? DType::boolean : last.dtype, last.shape};
  }

  [[nodiscard]] Shape view() const {
    const Shape& from = in(0).shape;
    if (node_.op == Op::permute) {
      expect_one_an_axis({"order"}, in(0).rank());
      const Ints order = node_.ints("order");
      Shape shape;
      for (int axis = 0; axis < in(0).rank(); ++axis) {
        expect(std::ranges::count(order, axis) == 1, "a permutation");
      }
      for (int64_t axis : order) shape.push_back(from[axis]);
      return shape;
    }
    if (node_.op == Op::reshape) {
      // Export may know of symbolic sizes that they divide, where Expr does not.
      const Expr difference = element_count(declared()) - element_count(from);
      expect(difference.range().contains(0), "as many elements");
      return declared();
    }
    if (node_.op == Op::unfold) {
      expect_one_an_axis({"dilations", "strides"}, in(0).rank() - 2);
      expect(declared().size() == 2 * from.size() - 2, "a position and a window for each axis");
      return declared();
    }
    expect(declared().size() == from.size(), "the same rank");
    if (node_.op == Op::slice) expect_one_an_axis({"starts", "steps"}, in(0).rank());
    if (node_.op == Op::pad) expect_one_an_axis({"low"}, in(0).rank());
    for (size_t axis = 0; axis < from.size(); ++axis) {
      const Expr size = declared()[axis];
      if (node_.op == Op::broadcast) expect(from[axis] == size || from[axis] == 1, "sizes of 1");
      if (node_.op != Op::slice || size.range().min == 0) continue;
      const Expr first = node_.sizes("starts")[axis];
      for (Expr end : {first, first + (size - 1) * node_.sizes("steps")[axis]}) {
        expect(!is_less(end, 0) && !is_less(from[axis] - 1, end), "to stay inside its operand");
      }
    }
    return declared();
  }

  [[nodiscard]] Shape concat() const {
    const int along = axis(in(0).rank());
    Shape shape = in(0).shape;
    for (int i = 1; i < count(); ++i) {
      expect(in(i).dtype == in(0).dtype && in(i).rank() == in(0).rank(), "one dtype and rank");
      Shape other = in(i).shape;
      other[along] = shape[along] = shape[along] + other[along];
      expect(other == shape, "equal sizes on the other axes");
    }
    return shape;
  }

  /// The shape of the indices, which are the operands from the second up to `end`.
  [[nodiscard]] Shape indexed(int end) const {
    expect(end > 1 && end == in(0).rank() + 1, "one index an axis");
    for (int i = 1; i < end; ++i) {
      expect(in(i) == Type{DType::i64, in(1).shape}, "i64 indices of one shape");
    }
    return in(1).shape;
  }

  void expect_combine(std::initializer_list<Op> allowed) const {
    expect(std::ranges::count(allowed, parse_op(node_.text("combine"))) > 0, "another combine");
  }

  [[nodiscard]] Type scatter() const {
    expect(in(count() - 1) == Type{in(0).dtype, indexed(count() - 1)}, "an update an index");
    expect_combine({Op::copy, Op::add, Op::mul, Op::min, Op::max});
    return in(0);
  }

  [[nodiscard]] Type recurrence() const {
    const Cell& cell = parse_cell(node_.text("cell"));
    const DType dtype = in(0).dtype;
    expect(is_float(dtype) && in(0).rank() == 4 && in(1).rank() == 3,
           "gates and weights of floats");
    const Shape& given = in(0).shape;
    const Expr directions = given[2], width = in(1).shape[2], columns = width * cell.gates;
    expect((directions == 1 || directions == 2) && width.is_constant() && width != 0,
           "one or two directions, and a fixed width");
    expect(given[3] == columns && in(1) == Type{dtype, {directions, columns, width}} &&
               in(2) == Type{dtype, {directions, columns}} &&
               in(3) == Type{dtype, {cell.states, given[1], directions, width}},
           "operands that fit its cell");
    return {dtype, {given[0] + (cell.states - 1), given[1], directions, width}};
  }

  [[nodiscard]] Type fourier() const {
    const Fourier f(graph_, node_);
    expect(in(0).dtype == DType::f32 || in(0).dtype == DType::f64, "wide floats");
    expect(!f.axes.empty() && f.axes.size() <= 3, "one to three axes");
    for (int64_t axis : f.axes) {
      expect(0 <= axis && axis < std::ssize(f.shape) && std::ranges::count(f.axes, axis) == 1,
             "distinct axes within its rank");
    }
    Shape spectrum = f.shape;
    Expr& last = spectrum[f.axes.back()];
    if (f.takes_complex() != f.gives_complex()) last = last / 2 + 1;
    spectrum.emplace_back(2);
    expect(!f.takes_complex() || in(0).shape == spectrum, "the parts of a spectrum");
    return {in(0).dtype, f.gives_complex() ? spectrum : f.shape};
  }

  [[nodiscard]] Type scan() const {
    (void)axis(in(0).rank());
    expect_combine({Op::add, Op::mul, Op::min, Op::max});
    return in(0);
  }

  [[nodiscard]] Type compact() const {
    expect(in(0).dtype == DType::boolean && in(0).rank() == 1, "a vector of booleans");
    return {DType::i64, {in(0).shape[0] + 1}};
  }

  [[nodiscard]] Type sort() const {
    expect(in(0).rank() > 0, "an axis");
    if (node_.attributes.contains("ranks")) expect_one_an_axis({"ranks"}, 2);
    const auto [first, ranks] = Ranks::of(graph_, node_);
    Shape shape = in(0).shape;
    expect(!is_less(first, 0) && !is_less(ranks, 0) && !is_less(shape.back(), first + ranks),
           "ranks that its rows have");
    shape.back() = ranks;
    return {DType::i64, shape};
  }

  [[nodiscard]] Type search() const {
    const Shape &rows = in(0).shape, &values = in(1).shape;
    expect(in(0).dtype == in(1).dtype && is_position(node_.type.dtype),
           "operands of one dtype, and a result of i32 or i64");
    expect(rows.size() == 1 || (!rows.empty() && rows.size() == values.size() &&
                                std::equal(rows.begin(), rows.end() - 1, values.begin())),
           "one row, or one for each row of values");
    return {node_.type.dtype, values};
  }

  [[nodiscard]] Type bag() const {
    const std::string& mode = node_.text("mode");
    const auto tables = static_cast<int>(node_.sizes("skipped").size());
    expect(mode == "sum" || mode == "mean" || mode == "max", "another mode");
    expect(tables > 0 && (count() == 3 * tables || (count() == 4 * tables && mode == "sum")),
           "rows, ids, offsets and perhaps the weights of a sum, for each table");
    expect(is_float(in(0).dtype) && in(0).rank() == 2 && is_position(in(1).dtype),
           "a matrix of floats, and ids of i32 or i64");
    const Expr width = in(0).shape[1];
    expect(declared().size() == 2 && declared()[1] == width * tables, "the columns of each table");
    for (const BagTable& table : tables_of(node_)) {
      const Type &rows = graph_[table.rows].type, &ids = graph_[table.ids].type;
      const Type& offsets = graph_[table.offsets].type;
      expect(rows.dtype == in(0).dtype && rows.rank() == 2 && rows.shape[1] == width,
             "tables of one dtype and width");
      expect(ids.dtype == in(1).dtype && ids.rank() == 1, "vectors of ids of one dtype");
      expect(offsets == Type{ids.dtype, {declared()[0]}} ||
                 offsets == Type{ids.dtype, {declared()[0] + 1}},
             "an offset for each bag, and perhaps one more");
      expect(!table.weights || graph_[*table.weights].type == Type{rows.dtype, ids.shape},
             "a weight for each id");
    }
    return {in(0).dtype, declared()};
  }

  [[nodiscard]] Type routed() const {
    const Shape &rows = in(0).shape, &stack = in(1).shape;
    expect(is_float(in(0).dtype) && !is_narrow(in(0).dtype) && in(1).dtype == in(0).dtype,
           "floats of one dtype");
    expect(rows.size() == 2 && stack.size() == 3 && rows[1] == stack[2],
           "rows, and a stack of matrices with their last axis");
    expect(in(2) == Type{DType::i64, {rows[0]}}, "an i64 id for each row");
    return {in(0).dtype, {rows[0], stack[1]}};
  }

  [[nodiscard]] Type nms() const {
    const Shape& boxes = in(0).shape;
    expect(is_float(in(0).dtype) && !is_half(in(0).dtype) && boxes.size() == 2 && boxes[1] == 4,
           "boxes of wide floats");
    expect(in(1) == Type{DType::i64, {boxes[0]}} && in(2) == Type{DType::i64},
           "a class a box, and a count");
    return {DType::boolean, {boxes[0]}};
  }

  [[nodiscard]] Type roi_align() const {
    expect(is_float(in(0).dtype) && in(0).rank() == 4 && declared().size() == 4 &&
               declared()[3] == in(0).shape[3],
           "images of floats, whose channels it keeps");
    expect(in(1) == Type{DType::i64, {declared()[0]}} &&
               in(2) == Type{compute_type(in(0).dtype), {declared()[0], 4}},
           "an image and a grid for each region");
    return {in(0).dtype, declared()};
  }

  [[nodiscard]] Type launch() const {
    const auto is_operand = [&](int64_t index) { return 0 <= index && index < count(); };
    const ForeignKernel kernel = ForeignKernel::of(node_);
    expect(node_.sizes("grid").size() == 3, "a grid with three sizes");
    expect(node_.sizes("values").size() == kernel.arguments.size(), "a value an argument");
    for (const ForeignKernel::Argument& argument : kernel.arguments) {
      expect(argument.type != "pointer" || is_operand(argument.operand), "pointers into operands");
    }
    expect(std::ranges::all_of(node_.ints("writes"), is_operand), "to write only its operands");
    return {DType::boolean, {}};
  }

  [[nodiscard]] Type written() const {
    const Node& launch = graph_[node_.operands[0]];
    const int64_t index = node_.integer("index");
    expect(launch.op == Op::launch && std::ranges::count(launch.ints("writes"), index) > 0,
           "an operand that its launch writes");
    return graph_[launch.operands[index]].type;
  }

  [[nodiscard]] Type nibbles() const {
    expect(is_int8(in(0).dtype) && in(0).rank() > 0, "rows of i8 or u8");
    Type type = in(0);
    type.shape.back() = type.shape.back() * 2;
    return type;
  }

  [[nodiscard]] Type prefix() const {
    expect(in(0).rank() == 1 && in(1) == Type{DType::i64}, "a vector and a count");
    expect(declared().size() == 1 && declared()[0].kind() == Expr::Kind::symbol, "a new symbol");
    return {in(0).dtype, declared()};
  }

  [[nodiscard]] Type overwrite() const {
    expect(graph_[node_.operands[0]].op == Op::input && in(0) == in(1), "an input of its type");
    return in(0);
  }

  [[nodiscard]] Shape reduced() const {
    Shape shape = in(0).shape;
    int64_t previous = -1;
    for (int64_t axis : node_.ints("axes")) {
      expect(previous < axis && axis < in(0).rank(), "ascending axes within its rank");
      shape[previous = axis] = 1;
    }
    return shape;
  }

  [[nodiscard]] Shape matmul() const {
    const Shape &a = in(0).shape, &b = in(1).shape;
    expect(a.size() >= 2 && b.size() >= 2 && a.back() == b.back(), "a common last axis");
    expect(b.size() == 2 || std::equal(a.begin(), a.end() - 2, b.begin(), b.end() - 2),
           "one matrix or the same batch");
    Shape shape = a;
    shape.back() = b[b.size() - 2];
    return shape;
  }

  [[nodiscard]] Shape convolution() const {
    const Shape &x = in(0).shape, &filter = in(1).shape;
    const int spatial = in(0).rank() - 2;
    expect(spatial > 0 && filter.size() == x.size(), "operands of one rank");
    expect_one_an_axis({"dilations", "padding", "strides"}, spatial);
    const int64_t groups = node_.integer("groups");
    expect(groups > 0 && x.back() == filter.back() * groups && is_multiple(filter[0], groups),
           "channels that fit its groups");
    Shape shape{x[0]};
    for (int i = 0; i < spatial; ++i) {
      const Expr reach = (filter[i + 1] - 1) * node_.sizes("dilations")[i] + 1;
      const Expr room = x[i + 1] + node_.sizes("padding")[i] * 2 - reach;
      shape.push_back(room / node_.sizes("strides")[i] + 1);
    }
    shape.push_back(filter[0]);
    return shape;
  }

  [[nodiscard]] Shape pool() const {
    const Shape& x = in(0).shape;
    expect(x.size() > 2 && declared().size() == x.size() && declared()[0] == x[0] &&
               declared().back() == x.back(),
           "to keep its batch and channels");
    expect_one_an_axis({"dilations", "padding", "strides", "window"}, in(0).rank() - 2);
    return declared();
  }

  [[nodiscard]] Shape resample() const {
    expect(count() > 1 && count() == 2 * in(0).rank() - 3, "two tables for each spatial axis");
    const Shape& x = in(0).shape;
    expect(is_float(in(0).dtype) && declared().size() == x.size() && declared()[0] == x[0] &&
               declared().back() == x.back(),
           "images of floats, whose batch and channels it keeps");
    for (int i = 1; i < count(); i += 2) {
      const auto& [dtype, table] = in(i);
      expect((dtype == DType::i32 || dtype == DType::i64) && table.size() == x.size() &&
                 in(i + 1) == Type{compute_type(in(0).dtype), table},
             "positions and weights of one shape");
      for (size_t axis = 0; axis < table.size(); ++axis) {
        expect(axis == 1 || table[axis] == 1 || table[axis] == declared()[axis - (axis > 0)],
               "tables that broadcast to its result");
      }
    }
    return declared();
  }

  [[nodiscard]] Shape attention() const {
    expect(3 <= count(), "a query, a key and a value");
    const Masking masking = Masking::of(graph_, node_);
    const int own = count() - static_cast<int>(masking.terms.size());
    expect(own <= 5, "query, key, value and perhaps a mask and a bias");
    for (int i = 0; i < own; ++i) expect(in(i).rank() == 4, "rank 4");
    const Shape &q = in(0).shape, &k = in(1).shape, &v = in(2).shape;
    expect(q[0] == k[0] && q[3] == k[3] && is_multiple(q[2], k[2]), "keys that fit its queries");
    expect(in(2) == Type{in(0).dtype, {k[0], k[1], k[2], v[3]}}, "values that fit its keys");
    expect(is_float(in(0).dtype) && q[3].is_constant() && v[3].is_constant(), "fixed float heads");
    const Shape scores{q[0], q[2], q[1], k[1]};
    for (int i = 3; i < own; ++i) {
      expect(in(i).shape == scores, "a mask of its scores' shape");
      const bool is_mask = i == 3 && in(i).dtype == DType::boolean;
      const bool is_bias = i == own - 1 && is_float(in(i).dtype);
      expect(is_mask || is_bias, "a boolean or float mask, or both in that order");
    }
    const std::optional<WeightGrid> grid = WeightGrid::of(node_);
    expect(
        !grid || (grid->step > 0 && 0 < grid->top && grid->top < 256 && in(0).dtype != DType::f64),
        "up to 255 positive steps for weights of at most 32 bits");
    if (masking.edit) {
      std::vector<Type> terms;
      for (int i = own; i < count(); ++i) terms.push_back(in(i));
      expect(is_valid_edit(*masking.edit, scores, terms), "an edit of its scores by its terms");
      expect(!masking.bias && masking.replaces != Masking::Replaces::product,
             "either an edit, or a bias and a fill that keeps it");
    }
    expect(!masking.mask || !masking.hides_future, "either a boolean mask or a hidden future");
    return {q[0], q[1], q[2], v[3]};
  }

  const Graph& graph_;
  const Node& node_;
};

}  // namespace

Type infer(const Graph& graph, const Node& node) { return Inference(graph, node).result(); }

}  // namespace cupola
