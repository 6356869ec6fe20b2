#include "cuda/tactics/attention/ranges.h"

#include <algorithm>
#include <cmath>

#include "cuda/jit/parts.h"
#include "cuda/tactics/attention/operands.h"
#include "ir/edit.h"
#include "ir/masking.h"

namespace cupola::cuda {
namespace {

/// The grid that takes the norms. Its blocks are kNormBlocks in kernels/attention/ranges.cuh.
constexpr int kBlocks = 256, kThreads = 512;
/// With a higher fill, the norms would seldom prove anything.
constexpr double kHighestFill = -5000;

/// How far hidden scores lie below shown ones: by `fill`, less what the products times `scale` make
/// up.
struct Margin {
  double scale, fill;
};

/// None if a bias or an edit could make up for any fill.
std::optional<Margin> margin_of(const Node& attention, const Masking& masking) {
  if (!masking.bias && !masking.edit) return Margin{attention.real("scale"), masking.fill};
  if (masking.replaces == Masking::Replaces::score && masking.fill == -INFINITY)
    return Margin{0, masking.fill};
  const std::optional<double> cap = masking.edit ? cap_of(*masking.edit) : std::nullopt;
  return cap ? std::optional(Margin{0, masking.fill + 3 * *cap}) : std::nullopt;
}

Operand take_norms(const Node& attention, Emitter& emitter) {
  const DType dtype = attention.type.dtype;
  Instantiation text(emitter);
  text.describe("attention", "norms");
  text.include("attention/ranges.cuh");
  std::vector<std::string> operands;
  for (Value heads : std::span(attention.operands).first(3)) {
    const Shape shape = emitter.graph()[heads].type.shape;
    const Emitter::Strided view = place_heads(heads, AttentionTiling::Form::mma, emitter);
    const std::vector fields{pass_tensor(text, view, format_as(dtype), 3),
                             text.size(shape[0] * shape[1] * shape[2]), text.size(shape[1]),
                             text.size(shape[2])};
    operands.push_back(fmt::format("attention::Rows<{}, {}, Index>{{{}}}", dtype, shape[3],
                                   fmt::join(fields, ", ")));
  }
  const Operand norms = emitter.scratch(kBlocks * kAlignment);
  const std::string pointer = text.pointer("u32", norms);
  Writer& out = text.out();
  std::move(text).launch(kBlocks, {kThreads, 0}, [&] {
    out.line("attention::take_norms<{}>({}, {}, {});", kThreads, kOwnTile, pointer,
             fmt::join(operands, ", "));
  });
  return norms;
}

/// The `shown` of find_range(), for each batch and head in which the mask differs.
Value shown_keys(Emitter& emitter, Value mask) {
  const Shape strides = place_mask(mask, emitter).strides;
  Builder& b = emitter.builder();
  for (int axis : {0, 1}) mask = strides[axis] == 0 ? b.slice(mask, axis, 0, 1) : mask;
  Shape shape = b.shape(mask);
  shape.insert(shape.end() - 1, 1);
  mask = b.reshape(mask, shape);
  shape[3] = 2;

  const Type wide{DType::i64, shape}, type{DType::i32, shape};
  const auto along = [&](int64_t axis) {
    return b.cast(b.add(Op::iota, {}, {{"axis", axis}}, wide), type.dtype);
  };
  const Value keys = b.cast(b.add(Op::size, {}, {{"of", Shape{shape[4]}}}, wide), type.dtype);
  const Value zero = b.literal(0, type), key = along(4);
  const Value distance =
      b.add(Op::where, {b.add(Op::eq, {along(3), zero}), b.add(Op::sub, {keys, key}),
                        b.add(Op::add, {key, b.literal(1, type)})});
  return b.reduce(Op::max, b.add(Op::where, {b.broadcast(mask, shape), distance, zero}), {4});
}

}  // namespace

bool suits_ranges(const Problem& problem, const Node& attention, const MaskLayout& mask) {
  const Graph& graph = problem.region.graph;
  const Masking masking = Masking::of(graph, attention);
  const Range keys = graph[attention.operands[1]].type.shape[1].range();
  const std::optional<Margin> margin = margin_of(attention, masking);
  if (!(masking.hides_future || mask.by_query) || !margin || !(margin->fill <= kHighestFill) ||
      attention.integer("causal") != 0 || keys.min == 0 || keys.max > 1 << 30) {
    return false;
  }
  double bytes = 0;
  for (Value heads : std::span(attention.operands).first(3)) {
    const Type& type = graph[heads].type;
    if (type.shape[3] == 0 || !is_multiple(type.shape[3], chunk_of(type.dtype))) return false;
    bytes += static_cast<double>(type.bytes().evaluate(problem.usual));
  }
  const double bandwidth =
      hardware_of(problem.target).rates.bytes_a_microsecond * problem.target.multiprocessors;
  // Hiding the future is sure to save nearly half the time, and another mask may save none.
  const double affordable = roofline(problem) * (masking.hides_future ? 0.6 : 0.35);
  return bytes / bandwidth + 3 * kLaunchMicroseconds < affordable;
}

Emitter::Strided find_ranges(Emitter& emitter, const Node& attention, int tile) {
  constexpr int64_t kRangeBytes = 8;
  const Masking masking = Masking::of(emitter.graph(), attention);
  const Expr queries = attention.type.shape[1];
  Shape shape{1, 1, ceil_div(queries, tile)};
  Instantiation text(emitter);
  text.describe("attention", "key ranges");
  text.include("attention/ranges.cuh");
  std::string shown = "nullptr";
  if (masking.mask) {
    const Value distances = shown_keys(emitter, *masking.mask);
    std::copy_n(emitter.builder().shape(distances).begin(), 2, shape.begin());
    shown = text.pointer("const i32", emitter.dense(distances));
  }
  const Operand norms = take_norms(attention, emitter);
  Emitter::Strided ranges{emitter.scratch(element_count(shape) * kRangeBytes),
                          dense_strides(shape)};
  for (int axis : {0, 1}) ranges.strides[axis] = shape[axis] == 1 ? 0 : ranges.strides[axis];

  const Margin margin = margin_of(attention, masking).value();
  const std::vector arguments{text.pointer("attention::KeyRange", ranges.operand),
                              text.pointer("const u32", norms),
                              shown,
                              text.size(queries),
                              text.size(emitter.builder().shape(attention.operands[1])[1]),
                              spell(margin.scale),
                              spell(margin.fill)};
  Writer& out = text.out();
  std::move(text).launch(element_count(shape), {32, 0}, [&] {
    out.line("attention::find_range<{}, Index>({}, {});", tile, kOwnTile,
             fmt::join(arguments, ", "));
  });
  return ranges;
}

}  // namespace cupola::cuda
