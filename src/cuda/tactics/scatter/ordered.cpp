// A scatter whose updates of one element apply in their order.

#include "cuda/jit/parts.h"
#include "cuda/tactics/scatter/forms.h"
#include "cuda/tactics/scatter/shared_axes.h"
#include "cuda/tactics/sort/sort.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 128;

/// A list of where the updates go along the axes that are not shared; -1 if out of range.
Value positions_of(const Node& scatter, const SharedAxes& shared, Builder& b) {
  const auto without_shared = [&](Value index) {
    const int rank = b.type(index).rank();
    for (int axis = 0; axis < rank; ++axis) {
      if (axis >= shared.first && axis < rank - shared.last) continue;
      index = b.slice(index, axis, 0, min(b.shape(index)[axis], 1));
    }
    return index;
  };
  const Type type = b.type(without_shared(scatter.operands[1]));
  const Value zero = b.literal(0, type);
  Value position = zero, is_inside = b.literal(1, {DType::boolean, type.shape});
  for (int axis = shared.first; axis < scatter.type.rank() - shared.last; ++axis) {
    const Value index = without_shared(scatter.operands[axis + 1]);
    const Value size = b.add(Op::size, {}, {{"of", Shape{scatter.type.shape[axis]}}}, type);
    position = b.add(Op::add, {b.add(Op::mul, {position, size}), index});
    for (Value test : {b.add(Op::le, {zero, index}), b.add(Op::lt, {index, size})}) {
      is_inside = b.add(Op::bit_and, {is_inside, test});
    }
  }
  return b.reshape(b.add(Op::where, {is_inside, position, b.literal(-1, type)}), {type.elements()});
}

}  // namespace

void apply_in_order(Value scatter, const Problem& problem, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Node& node = b[scatter];
  const SharedAxes shared(node, emitter);
  const Shape from = shared.group(b.shape(node.operands.back())),
              to = shared.group(node.type.shape);
  const Value positions = positions_of(node, shared, b);
  const Operand places = emitter.dense(positions);
  // Narrower keys take a radix sort half as many passes.
  const Value keys = b.cast(positions, to[1].range().max <= INT32_MAX ? DType::i32 : DType::i64);
  const Operand order =
      emit_sort(b.add(Op::sort, {keys}, {{"descending", int64_t{0}}}), problem, emitter);
  int64_t width = chunk_of(node.type.dtype);
  while (!is_multiple(from[2], width)) width /= 2;
  const Expr threads = element_count(from) / width;

  Instantiation text(emitter);
  text.include("generic/scatter.cuh");
  text.config(node.type.dtype, {{"kWidth", width}}, {});
  text.admit(threads);
  const std::string& combine = node.text("combine");
  const std::vector<std::string> arguments{
      text.pointer("const i64", places),
      text.pointer("const i64", order),
      text.pointer("const Config::Element", emitter.dense(node.operands.back())),
      text.pointer("Config::Element", emitter.result(scatter)),
      text.pointer("i32", {Operand::Space::fault}),
      text.size(from[0]),
      text.size(from[1]),
      text.size(to[1]),
      text.size(from[2] / width),
      fmt::format("[](auto element, auto update) {{ return {}; }}",
                  combine == "copy" ? "update" : fmt::format("op::{}(element, update)", combine))};
  Writer& out = text.out();
  std::move(text).launch(ceil_div(threads, kThreads), {.threads = kThreads, .shared_bytes = 0},
                         [&] {
                           out.line("scatter_in_order<Config, Config::Element, Index>({});",
                                    fmt::join(arguments, ", "));
                         });
}

}  // namespace cupola::cuda
