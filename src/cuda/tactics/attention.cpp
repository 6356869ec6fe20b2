// Attention as one kernel, which instantiates attention_mma.cuh or attention_fma.cuh.

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/check.h"
#include "cuda/jit/kernel.h"
#include "cuda/tactics/attention_tiling.h"
#include "cuda/tactics/tactics.h"
#include "plan/emitter.h"

namespace cupola::cuda {
namespace {

using Strided = Emitter::Strided;

constexpr std::string_view kSource = R"(#include "attention_{form}.cuh"

struct Config {{
  using Element = {element};
  using Mask = {mask};
  static constexpr int kDepth = {depth}, kWidth = {width};
  static constexpr bool kCausal = {causal};
  static constexpr int kQueries = {queries}, kKeys = {keys}, kColumns = {columns};
  static constexpr int {form_constants};
  static constexpr int kThreads = {threads}, kSharedBytes = {shared_bytes};
}};

extern "C" __global__ void __launch_bounds__(Config::kThreads, {resident_blocks})
kernel({parameters}) {{
  attention::{form_class}<Config>::run({{
      {fields}}});
}}
)";

/// A kernel's parameters, and the initialiser of attention::Arguments that is made from them.
class Arguments {
 public:
  explicit Arguments(Kernel& kernel) : kernel_(kernel) {}

  /// Passes the strides of the first `axes` axes.
  void add_tensor(std::string_view name, std::string_view type, const Strided& tensor, int axes) {
    kernel_.operands.push_back(tensor.operand);
    pointers_.push_back(fmt::format("{}* {}", type, name));
    std::string strides;
    for (int axis = 0; axis < axes; ++axis) strides += ", " + spell(tensor.strides[axis]);
    add(name, fmt::format("{{{}{}}}", name, strides));
  }

  void add_size(std::string_view name, Expr size) { add(name, spell(size)); }

  void add_real(std::string_view name, double value) {
    add(name, std::isfinite(value)
                  ? fmt::format("{:#}", value)
                  : fmt::format("__longlong_as_double({})", std::bit_cast<int64_t>(value)));
  }

  [[nodiscard]] std::string parameters() const {
    std::string text = fmt::format("{}", fmt::join(pointers_, ", "));
    for (size_t i = 0; i < kernel_.sizes.size(); ++i) text += fmt::format(", i64 size{}", i);
    return text;
  }

  [[nodiscard]] std::string fields() const {
    return fmt::format("{}", fmt::join(fields_, ",\n      "));
  }

 private:
  void add(std::string_view name, std::string_view value) {
    fields_.push_back(fmt::format(".{} = {}", name, value));
  }

  /// A constant is compiled in, and any other size becomes a parameter.
  std::string spell(Expr size) {
    if (size.is_constant()) return std::to_string(size.value());
    Shape& sizes = kernel_.sizes;
    const auto position = std::ranges::find(sizes, size) - sizes.begin();
    if (position == std::ssize(sizes)) sizes.push_back(size);
    return fmt::format("size{}", position);
  }

  Kernel& kernel_;
  std::vector<std::string> pointers_, fields_;
};

/// Queries, keys or values, with each row contiguous and aligned to `alignment` bytes.
Strided place_heads(Value value, int64_t alignment, Emitter& emitter) {
  const Type type = emitter.graph()[value].type;
  if (const std::optional<Strided> view = emitter.view(value)) {
    const Shape& strides = view->strides;
    const bool is_contiguous = strides[3] == 1 || type.shape[3] == 1;
    const bool is_aligned = is_multiple(view->operand.offset, alignment) &&
                            std::all_of(strides.begin(), strides.end() - 1, [&](Expr stride) {
                              return is_multiple(stride * size_of(type.dtype), alignment);
                            });
    if (is_contiguous && is_aligned) return *view;
  }
  return {emitter.dense(value), dense_strides(type.shape)};
}

/// A mask that has to be computed is so before it is broadcast, when it is far smaller.
Strided place_mask(Value value, Emitter& emitter) {
  if (const std::optional<Strided> view = emitter.view(value)) return *view;
  const Value source = look_through(emitter.graph(), value,
                                    [](const Node& node) { return node.op == Op::broadcast; });
  const Shape shape = emitter.graph()[source].type.shape;
  Strided mask{emitter.dense(source), dense_strides(shape)};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) mask.strides[axis] = 0;
  }
  return mask;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto tiling = config.get<AttentionTiling>();
  const Graph& graph = problem.region.graph;
  const Value anchor = problem.region.anchor(Op::attention).value();
  const Node& node = graph[anchor];
  const DType dtype = node.type.dtype;
  const Shape& result = node.type.shape;
  const Shape& key = graph[node.operands[1]].type.shape;
  const Expr batches = result[0], queries = result[1], heads = result[2], width = result[3];
  const int64_t depth = key[3].value();

  Kernel kernel{.grid = {batches * heads * ceil_div(queries, tiling.queries) *
                             ceil_div(width, tiling.columns),
                         1, 1},
                .threads = tiling.threads(),
                .shared_bytes = tiling.shared_bytes(dtype, depth)};

  Arguments arguments(kernel);
  const int64_t alignment = tiling.tensor_cores ? kChunkBytes : 1;
  const std::string input = fmt::format("const {}", dtype);
  arguments.add_tensor("query", input, place_heads(node.operands[0], alignment, emitter), 3);
  arguments.add_tensor("key", input, place_heads(node.operands[1], alignment, emitter), 3);
  arguments.add_tensor("value", input, place_heads(node.operands[2], alignment, emitter), 3);
  std::string_view mask = "void";
  if (node.operands.size() == 4) {
    mask = format_as(graph[node.operands[3]].type.dtype);
    arguments.add_tensor("mask", fmt::format("const {}", mask),
                         place_mask(node.operands[3], emitter), 4);
  }
  arguments.add_tensor("result", format_as(dtype), {emitter.result(anchor), dense_strides(result)},
                       3);
  arguments.add_size("batches", batches);
  arguments.add_size("queries", queries);
  arguments.add_size("keys", key[1]);
  arguments.add_size("heads", heads);
  arguments.add_size("heads_per_group", heads / key[2]);
  arguments.add_real("scale", node.real("scale"));

  const std::string form_constants =
      tiling.tensor_cores
          ? fmt::format("kQueryWarps = {}, kKeyWarps = {}", tiling.query_warps, tiling.key_warps)
          : fmt::format("kDepthStep = {}", tiling.depth_step);
  using fmt::arg;
  kernel.source = fmt::format(
      kSource, arg("form", tiling.tensor_cores ? "mma" : "fma"),
      arg("form_class", tiling.tensor_cores ? "MmaForm" : "FmaForm"),
      arg("form_constants", form_constants), arg("element", dtype), arg("mask", mask),
      arg("depth", depth), arg("width", width), arg("causal", node.integer("causal") != 0),
      arg("queries", tiling.queries), arg("keys", tiling.keys), arg("columns", tiling.columns),
      arg("threads", kernel.threads), arg("shared_bytes", kernel.shared_bytes),
      arg("resident_blocks", tiling.resident_blocks), arg("parameters", arguments.parameters()),
      arg("fields", arguments.fields()));
  emitter.add(to_step(std::move(kernel), emitter.sources()));
}

}  // namespace

const Tactic kAttention{.name = "attention", .propose = propose_attention, .build = build};

}  // namespace cupola::cuda
