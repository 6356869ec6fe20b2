#include "cuda/tactics/image/grouped_norm.h"

#include <algorithm>
#include <numeric>

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

/// A layer_norm, as fuse/decompose.cpp leaves it.
struct Decomposed {
  Value input, normal;
  Ints axes;
  double epsilon;
};

std::optional<Decomposed> as_layer_norm(const Graph& graph, Value normal) {
  bool matches = true;
  const auto operand = [&](Value value, Op op, size_t i) {
    matches = matches && graph[value].op == op;
    return matches ? graph[value].operands[i] : value;
  };
  // The sum that a mean divides by its number of terms.
  const auto sum_of = [&](Value mean) {
    const Value sum = operand(mean, Op::div, 0);
    const Node& count = graph[operand(operand(mean, Op::div, 1), Op::cast, 0)];
    const Type& terms = graph[operand(sum, Op::reduce, 0)].type;
    matches = matches && count.op == Op::size && graph[sum].text("combine") == "add" &&
              count.sizes("of")[0] * graph[sum].type.elements() == terms.elements();
    return sum;
  };
  const Value centred = operand(normal, Op::mul, 0), input = operand(centred, Op::sub, 0);
  const Value sum = sum_of(operand(operand(centred, Op::sub, 1), Op::broadcast, 0));
  const Value padded =
      operand(operand(operand(normal, Op::mul, 1), Op::broadcast, 0), Op::rsqrt, 0);
  const Value squares = sum_of(operand(padded, Op::add, 0));
  const Node& square = graph[operand(squares, Op::reduce, 0)];
  const Node& epsilon = graph[operand(padded, Op::add, 1)];
  if (!matches || graph[normal].type.dtype != DType::f32 || epsilon.op != Op::literal ||
      graph[sum].operands[0] != input || square.op != Op::mul ||
      square.operands != Values{centred, centred} ||
      graph[sum].sizes("axes") != graph[squares].sizes("axes")) {
    return std::nullopt;
  }
  const bool widens =
      graph[input].op == Op::cast && is_half(graph[graph[input].operands[0]].type.dtype);
  return Decomposed{widens ? graph[input].operands[0] : input, normal, graph[sum].ints("axes"),
                    std::get<double>(epsilon.scalar())};
}

std::optional<Decomposed> only_norm(const Graph& graph) {
  if (std::ranges::count(graph.nodes, Op::reduce, &Node::op) != 2) return std::nullopt;
  std::optional<Decomposed> found;
  for (Value value = 0; value < graph.size() && !found; ++value)
    found = as_layer_norm(graph, value);
  return found;
}

/// [images, pixels, groups, channels of a group], if the reduced `axes` are the second and last.
std::optional<Shape> as_groups(const Shape& shape, const Ints& axes) {
  Shape sizes(4, 1);
  size_t at = 0;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) continue;
    if (at % 2 != static_cast<size_t>(std::ranges::count(axes, axis))) ++at;
    if (at == sizes.size()) return std::nullopt;
    sizes[at] = sizes[at] * shape[axis];
  }
  const Expr channels = sizes[2] * sizes[3];
  const bool applies = at >= 2 && channels.is_constant() && 0 < channels.value() &&
                       std::in_range<int>(channels.value());
  return applies ? std::optional(sizes) : std::nullopt;
}

/// How much a part reads anew for each pixel, beside what it is given, and whether all in runs.
struct PixelReads {
  int count = 0;
  bool are_runs = true;
};

PixelReads pixel_reads(const Part& part, Expr pixels, Value given = -1) {
  const Dependence by_pixel(part.program, Expr::index("row", pixels));
  Writer unused;
  const Printer printer(part.program, unused);
  PixelReads reads;
  for (int i = 0; i < std::ssize(part.program.code); ++i) {
    const Instruction& x = part.program.code[i];
    const bool is_load = x.kind == Kind::load;
    if (x.kind == Kind::apply || !by_pixel(i)) continue;
    if (is_load && part.subgraph.leaves[x.buffer] == given) continue;
    ++reads.count;
    if (is_load && printer.varies_by_lane(i)) reads.are_runs &= printer.loads_run(i);
  }
  return reads;
}

}  // namespace

std::optional<Value> normed_value(const Graph& graph) {
  const std::optional<Decomposed> found = only_norm(graph);
  return found ? std::optional(look_through_reshapes(graph, found->input)) : std::nullopt;
}

std::optional<GroupedNorm> find_grouped_norm(const Graph& graph, const Values& outputs,
                                             Emitter& emitter) {
  const std::optional<Decomposed> found = only_norm(graph);
  if (!found || outputs.empty()) return std::nullopt;
  const Value source = found->input;
  const Shape& shape = graph[source].type.shape;
  const std::optional<Shape> sizes = as_groups(shape, found->axes);
  const Subgraph rest = emitter.remainder(outputs, {found->normal});
  if (!sizes || std::ranges::any_of(rest.graph.nodes, is_head) ||
      std::ranges::any_of(outputs, [&](Value v) { return graph[v].type.shape != shape; })) {
    return std::nullopt;
  }

  const Expr images = (*sizes)[0], pixels = (*sizes)[1], channels = (*sizes)[2] * (*sizes)[3];
  const int64_t width = std::gcd(channels.value(), chunk_of(graph[source].type.dtype));
  const Value input = emitter.builder().reshape(source, {images, pixels, channels});
  if (width == 1 || !pixel_reads(lower_factor(emitter, input, width), pixels).are_runs) {
    return std::nullopt;
  }

  const Shape at{Expr::index("batch", images), Expr::index("row", pixels),
                 Expr::index("run", channels)};
  Part after = lower_part(emitter, outputs, {found->normal},
                          flatten(at, Shape{images, pixels, channels}), at[2]);
  after.program = with_lanes(after.program, &Program::row, width);
  const Value base = look_through_reshapes(graph, source);
  return GroupedNorm{.input = input,
                     .dtype = graph[source].type.dtype,
                     .normal = found->normal,
                     .outputs = outputs,
                     .images = images,
                     .pixels = pixels,
                     .channels = static_cast<int>(channels.value()),
                     .group = static_cast<int>((*sizes)[3].value()),
                     .epsilon = found->epsilon,
                     .width = static_cast<int>(width),
                     .varies_by_pixel = pixel_reads(after, pixels, found->normal).count > 0,
                     .may_overwrite = category(graph[base].op) != Category::view &&
                                      emitter.view(base) &&
                                      std::ranges::count(rest.leaves, base) == 0};
}

}  // namespace cupola::cuda
