#include "cuda/tactics/product_factors.h"

#include "cuda/jit/printer.h"

namespace cupola::cuda {
namespace {

/// The elements in 16 bytes.
int64_t chunk_of(DType dtype) { return kAlignment / size_of(dtype); }

/// Both are [batches, rows or columns, depth].
struct Factors {
  Value left, right;
};

Factors matmul_factors(Builder& b, const Node& node) {
  const std::span<const Expr> left = b.shape(node.operands[0]), right = b.shape(node.operands[1]);
  const size_t batch_axes = right.size() - 2;
  const Expr batches = element_count(right.first(batch_axes));
  const Expr rows = element_count(left.first(left.size() - 1).subspan(batch_axes));
  return {b.reshape(node.operands[0], {batches, rows, left.back()}),
          b.reshape(node.operands[1], {batches, right[batch_axes], right.back()})};
}

/// The left factor's rows are the windows. Repacking copies the image, never those.
Factors convolution_factors(Emitter& emitter, const Node& node, bool repack) {
  Builder& b = emitter.builder();
  const Expr groups = node.integer("groups");
  Value x = node.operands[0], filter = node.operands[1];
  Shape image = b.shape(x), window = b.shape(filter);
  if (repack) {
    window.back() = round_up(window.back(), chunk_of(node.type.dtype));
    filter = b.pad(filter, window);
    Shape by_group = image;
    by_group.back() = groups;
    by_group.push_back(image.back() / groups);
    x = b.reshape(x, by_group);
    by_group.back() = window.back();
    image.back() = groups * window.back();
    x = b.reshape(b.pad(x, by_group), image);
    emitter.dense(x);
  }

  Shape low(image.size()), windows(node.type.shape.begin(), node.type.shape.end() - 1);
  const Expr rows = element_count(windows);
  const Expr taps = element_count(std::span(window).subspan(1, window.size() - 2));
  for (size_t axis = 1; axis + 1 < image.size(); ++axis) {
    low[axis] = node.sizes("padding")[axis - 1];
    image[axis] = image[axis] + low[axis] * 2;
    windows.push_back(window[axis]);
  }
  windows.push_back(image.back());
  x = b.add(Op::pad, {x}, {{"low", low}}, {.shape = image});
  x = b.add(Op::unfold, {x},
            {{"dilations", node.sizes("dilations")}, {"strides", node.sizes("strides")}},
            {.shape = windows});
  x = b.permute(b.reshape(x, {rows, taps, groups, window.back()}), {2, 0, 1, 3});
  const Expr depth = taps * window.back();
  return {b.reshape(x, {groups, rows, depth}),
          b.reshape(filter, {groups, window[0] / groups, depth})};
}

/// Lowers `roots`, whose elements `position` numbers. Its index `last` takes the place of the row.
ProductPart lower_part(const Emitter& emitter, const Values& roots, Expr position, Expr last) {
  Subgraph subgraph = emitter.remainder(roots);
  Program program = lower(subgraph.graph);
  program = substitute(program, {{program.row, position}});
  program.row = last;
  return {std::move(subgraph), std::move(program)};
}

/// Makes a program give zeros from the end of its rows up to `rows`. A pad in the graph would do
/// that too, but positions simplify much better while the row is known to be in range.
Program with_zero_rows(Program program, Expr rows) {
  const Expr longer = Expr::index(program.row.name(), rows);
  const Expr guard = extent(program.row) - 1 - longer;
  if (rows == extent(program.row)) return program;
  program = substitute(program, {{program.row, longer}});
  program.row = longer;

  using Kind = Instruction::Kind;
  for (Instruction& x : program.code) {
    if (x.kind == Kind::load || x.kind == Kind::bind) x.guards.push_back(guard);
  }
  int& result = program.stores[0].value;
  if (program.code[result].kind == Kind::load) return program;
  const DType dtype = program.code[result].dtype;
  const auto next = static_cast<int>(program.code.size());
  program.code.push_back({.kind = Kind::inside, .dtype = DType::boolean, .guards = {guard}});
  program.code.push_back({.kind = Kind::literal, .dtype = dtype, .literal = 0.});
  program.code.push_back({Kind::apply, dtype, Op::where, {next, result, next + 1}});
  result = next + 2;
  return program;
}

ProductPart lower_factor(const Emitter& emitter, Value factor) {
  const auto& [dtype, shape] = emitter.graph()[factor].type;
  const Shape at{Expr::index("batch", shape[0]), Expr::index("row", shape[1]),
                 Expr::index("chunk", shape[2])};
  ProductPart part = lower_part(emitter, {factor}, flatten(at, shape), at[2]);
  part.program = with_lanes(with_zero_rows(part.program, round_up(shape[2], chunk_of(dtype))),
                            &Program::row, chunk_of(dtype));
  return part;
}

ProductPart lower_epilogue(const Emitter& emitter, const Region& region, const Node& anchor,
                           const ProductSizes& sizes) {
  const Expr batch = Expr::index("batch", sizes.batches), row = Expr::index("row", sizes.rows);
  const Expr outer =
      anchor.op == Op::matmul ? batch * sizes.rows + row : row * sizes.batches + batch;
  int64_t width = chunk_of(anchor.type.dtype);
  while (!is_multiple(sizes.columns, width)) width /= 2;
  const Expr column = Expr::index("run", sizes.columns);
  ProductPart part =
      lower_part(emitter, region.graph.outputs, outer * sizes.columns + column, column);
  part.program = with_lanes(part.program, &Program::row, width);
  return part;
}

}  // namespace

bool is_in_memory(const ProductPart& factor) {
  Writer unused;
  return Printer(factor.program, unused).loads_run(factor.program.stores[0].value) &&
         !factor.program.can_fault();
}

ProductParts restate(const Region& region, Value anchor, bool repack, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Node& node = b[anchor];
  auto [left, right] =
      node.op == Op::matmul ? matmul_factors(b, node) : convolution_factors(emitter, node, repack);
  const ProductSizes sizes{b.shape(left)[0], b.shape(left)[1], b.shape(right)[1],
                           round_up(b.shape(left)[2], chunk_of(node.type.dtype))};

  const auto lay_out = [&](Value factor, bool may_pack) {
    ProductPart part = lower_factor(emitter, factor);
    if (!may_pack || is_in_memory(part)) return part;
    factor = b.pad(factor, {sizes.batches, b.shape(factor)[1], sizes.depth});
    emitter.dense(factor);
    return lower_factor(emitter, factor);
  };
  const bool right_is_weight = emitter.is_weight(right);
  return {sizes, lay_out(left, repack && node.op == Op::matmul),
          lay_out(right, repack || right_is_weight), right_is_weight,
          lower_epilogue(emitter, region, node, sizes)};
}

}  // namespace cupola::cuda
