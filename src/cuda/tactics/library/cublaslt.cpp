// Matrix products by cuBLASLt, and the convolutions that are no more than that. A form has:
//   fusion       how much of the epilogue the call may do
//   repack       whether to copy both factors into aligned rows, rather than read them as they lie
//   output_unit  what the result's rows are padded to a multiple of

#include <algorithm>

#include "cuda/tactics/library/epilogue.h"
#include "cuda/tactics/library/proposals.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kAlgorithmsAForm = 8;
constexpr auto kLibrary = Emitter::User::library;

/// The fast kernels move runs of this many elements.
int64_t vector_unit(DType dtype) { return kAlignment / size_of(dtype); }

bool is_pointwise_convolution(const Graph& graph, const Node& node) {
  const auto all_are = [](std::span<const Expr> sizes, Expr size) {
    return std::ranges::count(sizes, size) == std::ssize(sizes);
  };
  const std::span<const Expr> filter = graph[node.operands[1]].type.shape;
  return node.integer("groups") == 1 && all_are(filter.subspan(1, filter.size() - 2), 1) &&
         all_are(node.sizes("strides"), 1) && all_are(node.sizes("padding"), 0);
}

std::optional<Value> find_product(const Region& region) {
  const std::optional<Value> convolution = region.anchor(Op::convolution);
  if (!convolution) return region.anchor(Op::matmul);
  return is_pointwise_convolution(region.graph, region.graph[*convolution]) ? convolution
                                                                            : std::nullopt;
}

/// The one matrix that a batch repeats, or else the batch.
Value without_repeats(Builder& builder, Value value) {
  const Shape shape = builder.shape(value);
  const int batch_axes = builder.type(value).rank() - 2;
  const auto is_base = [&](Value base) { return category(builder[base].op) != Category::view; };
  const auto view = strided_view(builder.graph(), value, is_base);
  if (!view || std::ranges::count(std::span(view->strides).first(batch_axes), 0) < batch_axes ||
      builder.type(value).elements() == 0) {
    return value;
  }
  for (int axis = 0; axis < batch_axes; ++axis) value = builder.slice(value, axis, 0, 1);
  return builder.reshape(value, {shape[batch_axes], shape.back()});
}

/// A factor in memory: [..., rows, k], with strides.
struct Factor {
  Operand operand;
  Shape shape, strides;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }

  /// The stride of axes [first, end) taken as one, if they can be; 0 if they hold one element.
  [[nodiscard]] std::optional<Expr> merged_stride(int first, int end) const {
    std::optional<Expr> stride;
    Expr count = 1;
    for (int axis = end - 1; axis >= first; --axis) {
      if (shape[axis] == 1) continue;
      if (stride && strides[axis] != *stride * count) return std::nullopt;
      if (!stride) stride = strides[axis];
      count = count * shape[axis];
    }
    return stride.value_or(0);
  }

  /// As matrices, if it can be read so: the first `batch_axes` axes count them, and the others but
  /// the last count their rows.
  [[nodiscard]] std::optional<CublasLtMatrix> matrices(int batch_axes, DType dtype) const {
    const auto batch_stride = merged_stride(0, batch_axes);
    const auto row_stride = merged_stride(batch_axes, rank() - 1);
    if (!batch_stride || !row_stride) return std::nullopt;

    const Expr rows = element_count(std::span(shape).first(rank() - 1).subspan(batch_axes));
    const Expr columns = shape.back(), column_stride = strides.back();
    const auto fits = [](Expr run, Expr stride) { return is_less(run - 1, stride); };
    CublasLtMatrix matrix{.batch_stride = *batch_stride};
    if ((column_stride == 1 || columns == 1) && (rows == 1 || fits(columns, *row_stride))) {
      matrix.leading = rows == 1 ? columns : *row_stride;
    } else if ((*row_stride == 1 || rows == 1) && fits(rows, column_stride)) {
      matrix.transposed = true;
      matrix.leading = column_stride;
    } else {
      return std::nullopt;
    }
    while (!is_multiple(operand.offset, matrix.alignment) ||
           !is_multiple(*batch_stride * size_of(dtype), matrix.alignment)) {
      matrix.alignment /= 2;
    }
    return matrix;
  }
};

Factor dense_factor(Value value, Emitter& emitter) {
  const Shape& shape = emitter.builder().shape(value);
  return {emitter.dense(value, kLibrary), shape, dense_strides(shape)};
}

/// A weight is packed at load, so it can always be aligned: by transposing it if that is enough,
/// and otherwise by leaving a gap after each row.
Factor packed_factor(Value weight, Emitter& emitter) {
  Builder& builder = emitter.builder();
  const Shape shape = builder.shape(weight);
  const int64_t unit = vector_unit(builder.dtype(weight));
  const bool transposes = !is_multiple(shape.back(), unit) && is_multiple(shape.end()[-2], unit);
  Factor factor = dense_factor(
      transposes ? builder.transpose(weight) : widen(builder, weight, round_up(shape.back(), unit)),
      emitter);
  if (transposes) std::swap(factor.strides.end()[-2], factor.strides.back());
  factor.shape = shape;
  return factor;
}

/// Where a value can be read as matrices, with as few batch axes as it allows, but `least` or more.
std::pair<Factor, int> place(Value value, int least, bool repack, Emitter& emitter) {
  const Type& type = emitter.builder().type(value);
  std::optional<Factor> factor;
  if (emitter.is_weight(value) && (repack || !emitter.is_live(value))) {
    factor = packed_factor(value, emitter);
  } else if (const auto view = repack ? std::nullopt : emitter.view(value, kLibrary)) {
    const auto runs_forward = [](Expr stride) { return is_less(-1, stride); };
    if (std::ranges::all_of(view->strides, runs_forward)) {
      factor = {view->operand, type.shape, view->strides};
    }
  }
  for (int batch_axes = least; factor && batch_axes <= type.rank() - 2; ++batch_axes) {
    if (factor->matrices(batch_axes, type.dtype)) return {*factor, batch_axes};
  }
  return {dense_factor(value, emitter), least};
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  Builder& builder = emitter.builder();
  const Value anchor = find_product(problem.region).value();
  const Node& node = builder[anchor];
  const DType dtype = node.type.dtype;
  const bool repack = config.at("repack");

  Value a = node.operands[0], b = node.operands[1];
  Expr n = node.type.shape.back(), k = builder.shape(a).back();
  b = node.op == Op::convolution ? builder.reshape(b, {n, k}) : without_repeats(builder, b);
  // When b is one matrix, the batch may merge into a's rows. Otherwise a may be the one matrix.
  const int least_batch_axes = builder.type(b).rank() - 2;
  if (least_batch_axes > 0) a = without_repeats(builder, a);

  n = round_up(n, config.at("output_unit").get<int64_t>());
  if (repack) k = round_up(max(k, 1), vector_unit(dtype));
  Shape b_shape = builder.shape(b);
  b_shape.end()[-2] = n;
  b_shape.back() = k;
  a = widen(builder, a, k);
  b = builder.pad(b, b_shape);

  const int least_of_a = std::min(least_batch_axes, builder.type(a).rank() - 2);
  const auto [a_factor, a_batch_axes] = place(a, least_of_a, repack, emitter);
  const auto [b_factor, b_batch_axes] = place(b, least_batch_axes, repack, emitter);
  const std::span<const Expr> leading = std::span(node.type.shape).first(node.type.rank() - 1);
  const int batch_axes = std::max(a_batch_axes, b_batch_axes);

  const LibraryEpilogue epilogue = match_epilogue(problem.region, anchor, config.at("fusion"));
  std::vector operands{a_factor.operand, b_factor.operand};
  std::ranges::copy(epilogue_operands(epilogue, n, emitter), std::back_inserter(operands));
  const CublasLtCall call{.dtype = dtype,
                          .tf32 = dtype == DType::f32 && node.integer("tf32") != 0,
                          .batch = element_count(leading.first(batch_axes)),
                          .m = element_count(leading.subspan(batch_axes)),
                          .n = n,
                          .k = k,
                          .a = a_factor.matrices(a_batch_axes, dtype).value(),
                          .b = b_factor.matrices(b_batch_axes, dtype).value(),
                          .bias = epilogue.bias.has_value(),
                          .residual = epilogue.residual.has_value(),
                          .relu = epilogue.relu};
  add_call(call, std::move(operands), config, emitter);
  emitter.allow_over_residuals({epilogue.end});  // cuBLASLt lets C and D be one matrix.
}

bool is_aligned(const Json& parameters, const Bindings& sizes) {
  const auto call = parameters.get<CublasLtCall>();
  if (call.dtype == DType::f64) return true;
  const auto is_whole = [&](Expr run) {
    return run.evaluate(sizes) % vector_unit(call.dtype) == 0;
  };
  const auto has_whole_runs = [&](const CublasLtMatrix& matrix, Expr rows) {
    return matrix.alignment == kAlignment && is_whole(matrix.leading) &&
           is_whole(matrix.transposed ? rows : call.k);
  };
  // A single column is a matrix-vector product, whose kernels store one element at a time anyway.
  return has_whole_runs(call.a, call.m) && has_whole_runs(call.b, call.n) &&
         (call.n == 1 || is_whole(call.n));
}

std::vector<LibraryChoice> suggest_algorithms(Gpu& gpu, const Json& call, const Bindings& sizes) {
  return suggest(gpu, call.get<CublasLtCall>(), sizes, kAlgorithmsAForm);
}

/// Vectors and float64 have kernels of their own, which may lack epilogues. Some of cuBLASLt's
/// relus turn NaN into zero, so that is offered only where the tuner checks the very kernel.
Fusion richest_fusion(const Problem& problem, DType dtype, Expr n, Expr k) {
  if (!can_ask_library(problem) && (dtype == DType::f64 || n == 1 || k == 1)) return Fusion::none;
  return can_ask_library(problem) ? Fusion::relu : Fusion::sums;
}

std::vector<Proposal> propose(const Problem& problem) {
  const std::optional<Value> anchor = find_product(problem.region);
  if (!anchor) return {};
  const Node& node = problem.region.graph[*anchor];
  const DType dtype = problem.region.graph[node.operands[0]].type.dtype;
  if (!is_library_dtype(dtype, problem.target)) return {};
  const Expr n = node.type.shape.back();
  const Expr k = problem.region.graph[node.operands[0]].type.shape.back();

  Ints output_units{1};
  if (n != 1 && !is_multiple(n, vector_unit(dtype))) output_units.push_back(vector_unit(dtype));
  std::vector<Json> forms;
  for (Fusion fusion : {richest_fusion(problem, dtype, n, k), Fusion::none}) {
    for (bool repack : {false, true}) {
      // cuBLASLt takes no empty sum, and repacking gives one a column of zeros.
      if (!repack && k.range().min == 0) continue;
      for (int64_t output_unit : output_units) {
        forms.push_back({{"fusion", fusion}, {"repack", repack}, {"output_unit", output_unit}});
      }
    }
  }
  return propose_forms(problem, kCublasLt, {CublasLtCall::kKind, suggest_algorithms, is_aligned},
                       forms);
}

}  // namespace

const Tactic kCublasLt{"cublaslt", propose, build};

}  // namespace cupola::cuda
