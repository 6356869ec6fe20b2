#include "cuda/tactics/gemv/matrix.h"

#include <algorithm>
#include <numeric>

#include "passes/narrow_weights.h"

namespace cupola::cuda::gemv {
namespace {

/// Whether the floats `zero` are exact in `dtype`.
bool is_exact_in(const Graph& graph, Value zero, DType dtype) {
  const Node& source = graph[look_through_views(graph, zero)];
  const DType from = source.op == Op::cast ? graph[source.operands[0]].type.dtype : dtype;
  return source.type.dtype == dtype || is_int8(from);
}

/// A zero point that the product's dtype would round becomes part of the offset.
Matrix narrow_matrix(Builder& b, const NarrowWeights& weights, DType dtype) {
  const Shape shape{b.shape(weights.stored)[0], b.shape(weights.stored)[1] / weights.group};
  const auto wide = [&](std::optional<Value> part, double otherwise) {
    return part ? b.cast(*part, DType::f32) : b.literal(otherwise, {DType::f32, shape});
  };
  const bool has_zeros = weights.zero && is_exact_in(b.graph(), *weights.zero, dtype);
  const bool moves_zeros = weights.zero && !has_zeros;
  const Value scale = wide(weights.scale, 1), zero = wide(weights.zero, 0);
  Value offset = wide(weights.offset, 0);
  if (moves_zeros) offset = b.add(Op::sub, {offset, b.add(Op::mul, {zero, scale})});
  return {.format = {.stored = b.dtype(weights.stored),
                     .bits = weights.bits,
                     .group = weights.group,
                     .has_zeros = has_zeros,
                     .has_offsets = weights.offset || moves_zeros},
          .stored = weights.bits == 4 ? pack_nibbles(b, weights.stored) : weights.stored,
          .parts = {scale, zero, offset}};
}

}  // namespace

std::vector<Constant> Format::constants() const {
  return {Constant::type("Stored", format_as(stored)),
          {"kBits", bits},
          {"kGroup", group},
          {"kHasZeros", has_zeros},
          {"kHasOffsets", has_offsets}};
}

bool is_constant(const Problem& problem, const Emitter& emitter, Value value) {
  const Graph& graph = emitter.graph();
  const auto [part, leaves] =
      extract(graph, {value}, [&](Value v) { return graph[v].op == Op::input; });
  const auto is_weight = [&](Value leaf) {
    return problem.region.inputs[graph[leaf].integer("index")] == Storage::weight;
  };
  return std::ranges::all_of(leaves, is_weight) && symbols_of(part).empty() &&
         std::ranges::count(part.nodes, Op::gather, &Node::op) == 0;
}

std::optional<Matrix> find_matrix(const Problem& problem, Emitter& emitter, Value factor) {
  Builder& b = emitter.builder();
  const Type type = b.type(factor);
  if (type.rank() != 2 || !is_constant(problem, emitter, factor)) return std::nullopt;
  const int64_t depth = type.shape[1].value();
  Matrix matrix{{type.dtype, 16, depth}, factor};
  if (!emitter.is_weight(factor)) {
    const std::optional<NarrowWeights> narrow = as_narrow_weights(b, factor);
    if (!narrow) return std::nullopt;
    matrix = narrow_matrix(b, *narrow, type.dtype);
  }
  const Format& format = matrix.format;
  const int64_t chunk = kAlignment * 8 / format.bits;
  const bool has_even_groups = format.group == depth || format.group % format.piece() == 0 ||
                               (format.piece() % format.group == 0 && format.group % chunk == 0);
  if (depth % chunk != 0 || !has_even_groups || !emitter.is_weight(matrix.stored)) {
    return std::nullopt;
  }
  return matrix;
}

std::string print_groups(Instantiation& text, std::string_view name, const Matrix& matrix) {
  if (!matrix.format.is_narrow()) return "nullptr";
  const Subgraph part = text.emitter().remainder(matrix.parts);
  const Shape& shape = text.emitter().graph()[matrix.parts[0]].type.shape;
  const Expr row = Expr::index("row", shape[0]), column = Expr::index("column", shape[1]);
  const Program program =
      over_rows_and_columns(lower(part.graph), row, column, row * shape[1] + column);
  std::vector<int> code(program.code.size());
  std::iota(code.begin(), code.end(), 0);
  Writer& out = text.out();
  return text.functor(name, program, code, part, {}, [&](Printer& printer) {
    out.block("CUPOLA_DEVICE gemv::Group operator()(Index row, Index column) const", [&] {
      for (int i : code) printer.declare(i), printer.assign(i);
      std::vector<std::string> parts;
      for (const Store& store : program.stores) parts.push_back(printer.value(store.value));
      out.line("return {{{}}};", fmt::join(parts, ", "));
    });
  });
}

Program over_rows_and_columns(Program program, Expr row, Expr column, Expr position) {
  const Expr element = program.row;
  program = substitute(std::move(program), {{element, position}});
  program.row = row;
  program.column = column;
  program.lane = Expr::index("lane", 1);
  return program;
}

}  // namespace cupola::cuda::gemv
