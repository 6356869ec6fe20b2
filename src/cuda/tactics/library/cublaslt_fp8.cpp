// A large product of FP8 matrices by cuBLASLt, where each scale serves all of it.

#include <algorithm>

#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/library/proposals.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kAlgorithms = 4;
constexpr double kLeastMicroseconds = 4;
constexpr auto kLibrary = Emitter::User::library;

/// end = cast(matmul * scales + bias), and nothing else reads what lies between.
struct Scaled {
  Value end;
  Values scales = {};  ///< Each is one number throughout.
  std::optional<Value> bias = {};
};

/// Whether `value` repeats one element along its first `axes`.
bool is_repeated_along(const Graph& graph, Value value, size_t axes) {
  const auto is_base = [&](Value base) { return category(graph[base].op) != Category::view; };
  const std::optional<StridedView> view = strided_view(graph, value, is_base);
  if (!view) return false;
  return graph[view->base].op == Op::literal ||
         std::ranges::all_of(std::span(view->strides).first(axes), [](Expr x) { return x == 0; });
}

std::optional<Scaled> match(const Graph& graph, Value matmul) {
  const std::vector<Values> users = users_of(graph);
  const size_t rank = graph[matmul].type.shape.size();
  Scaled scaled{matmul};
  while (users[scaled.end].size() == 1 && users[scaled.end][0] != kResult) {
    const Node& user = graph[users[scaled.end][0]];
    const Value other = user.operands[0] == scaled.end ? user.operands.back() : user.operands[0];
    scaled.end = users[scaled.end][0];
    if (user.op == Op::cast && is_half(user.type.dtype)) {
      // The library takes a bias of the result's dtype, so it must have been widened from that.
      if (!scaled.bias) return scaled;
      const Node& bias = graph[look_through_views(graph, *scaled.bias)];
      const bool was_widened =
          bias.op == Op::cast && graph[bias.operands[0]].type.dtype == user.type.dtype;
      return was_widened ? std::optional(scaled) : std::nullopt;
    }
    if (scaled.bias) break;
    if (user.op == Op::mul && is_repeated_along(graph, other, rank)) {
      scaled.scales.push_back(other);
    } else if (user.op == Op::add && is_repeated_along(graph, other, rank - 1)) {
      scaled.bias = other;
    } else {
      break;
    }
  }
  return std::nullopt;
}

/// The first of `value` along its first `axes`.
Value first_along(Builder& b, Value value, int axes) {
  for (int axis = 0; axis < axes; ++axis) value = b.slice(value, axis, 0, 1);
  return value;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Value anchor = problem.region.anchors()[0];
  const Node& node = b[anchor];
  const Scaled scaled = match(problem.region.graph, anchor).value();
  const DType dtype = b.dtype(scaled.end);
  const int rank = node.type.rank();
  const Expr n = node.type.shape.back(), k = b.shape(node.operands[0]).back();

  // The library takes two, which spares most layers a kernel for their product.
  Values scales;
  for (Value each : scaled.scales) {
    const Value scale = first_along(b, each, rank);
    if (scales.size() == 2) {
      scales.back() = b.add(Op::mul, {scales.back(), scale});
    } else {
      scales.push_back(scale);
    }
  }
  if (scales.empty()) scales.push_back(b.literal(1, {DType::f32, Shape(rank, 1)}));
  std::vector operands{emitter.dense(node.operands[0], kLibrary),
                       emitter.dense(node.operands[1], kLibrary)};
  if (scaled.bias) {
    operands.push_back(
        emitter.dense(b.cast(first_along(b, *scaled.bias, rank - 1), dtype), kLibrary));
  }
  for (Value scale : scales) operands.push_back(emitter.dense(scale, kLibrary));
  operands.insert(operands.begin() + 2, emitter.result(scaled.end, kLibrary));
  add_call(CublasLtCall{.dtype = DType::e4m3,
                        .batch = 1,
                        .m = node.type.elements() / n,
                        .n = n,
                        .k = k,
                        .a = {.leading = k, .batch_stride = 0},
                        .b = {.leading = k, .batch_stride = 0},
                        .bias = scaled.bias.has_value(),
                        .scaled_to = dtype,
                        .has_two_scales = scales.size() == 2},
           std::move(operands), config, emitter);
}

std::vector<LibraryChoice> suggest_algorithms(Gpu& gpu, const Json& call, const Bindings& sizes) {
  return suggest(gpu, call.get<CublasLtCall>(), sizes, kAlgorithms);
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = problem.region.anchor(Op::matmul);
  if (!anchor || !can_ask_library(problem) || !hardware_of(problem.target).has.fp8) return {};
  const Graph& graph = problem.region.graph;
  const Type &left = graph[graph[*anchor].operands[0]].type,
             &right = graph[graph[*anchor].operands[1]].type;
  const bool applies = left.dtype == DType::e4m3 && right.dtype == DType::e4m3 &&
                       right.rank() == 2 && is_multiple(right.shape[0], kAlignment) &&
                       is_multiple(right.shape[1], kAlignment) && right.elements() != 0 &&
                       roofline(problem) >= kLeastMicroseconds && match(graph, *anchor);
  if (!applies) return {};
  const auto is_aligned = [](const Json&, const Bindings&) { return true; };
  return propose_forms(problem, kCublasLtFp8, {CublasLtCall::kKind, suggest_algorithms, is_aligned},
                       std::vector(1, Json::object()));
}

}  // namespace

const Tactic kCublasLtFp8{"cublaslt_fp8", propose, build};

}  // namespace cupola::cuda
