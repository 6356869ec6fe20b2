#include "cuda/driver/cublaslt.h"

#include <cublasLt.h>

#include <numeric>

#include "base/check.h"
#include "cuda/driver/cublaslt_errata.h"
#include "cuda/driver/library_calls.h"
#include "cuda/driver/library_session.h"
#include "cuda/driver/toolkit.h"

#define CUPOLA_LT_STATUS(name, ...) CUPOLA_FUNCTION(cublaslt, name)(__VA_ARGS__)
#define CUPOLA_LT(name, ...) check_status(CUPOLA_LT_STATUS(name, __VA_ARGS__), #name)

namespace cupola::cuda {
namespace {

const Library& cublaslt() {
  static const Library library = open_component(Component::cublaslt);
  return library;
}

void check_status(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) [[likely]]
    return;
  require<OutOfMemory>(status != CUBLAS_STATUS_ALLOC_FAILED,
                       "the GPU ran out of memory in {}. Free some, and try again.", call);
  fail<DeviceError>("{} failed: {} (cuBLAS status {})", call,
                    CUPOLA_LT_STATUS(cublasLtGetStatusString, status), static_cast<int>(status));
}

struct CublasLtState {
  CublasLtState() { CUPOLA_LT(cublasLtCreate, &handle); }
  cublasLtHandle_t handle = nullptr;
};
using CublasLt = PerGpu<CublasLtState>;

struct Destroy {
  void operator()(cublasLtMatmulDesc_t p) const { CUPOLA_LT_STATUS(cublasLtMatmulDescDestroy, p); }
  void operator()(cublasLtMatrixLayout_t p) const {
    CUPOLA_LT_STATUS(cublasLtMatrixLayoutDestroy, p);
  }
  void operator()(cublasLtMatmulPreference_t p) const {
    CUPOLA_LT_STATUS(cublasLtMatmulPreferenceDestroy, p);
  }
};
using Operation = std::unique_ptr<cublasLtMatmulDescOpaque_t, Destroy>;
using Layout = std::unique_ptr<cublasLtMatrixLayoutOpaque_t, Destroy>;
using Preference = std::unique_ptr<cublasLtMatmulPreferenceOpaque_t, Destroy>;

// A value's type must have the width that cublasLt.h gives for the attribute.
void set(const Operation& to, cublasLtMatmulDescAttributes_t name, auto value) {
  CUPOLA_LT(cublasLtMatmulDescSetAttribute, to.get(), name, &value, sizeof value);
}
void set(const Layout& to, cublasLtMatrixLayoutAttribute_t name, auto value) {
  CUPOLA_LT(cublasLtMatrixLayoutSetAttribute, to.get(), name, &value, sizeof value);
}
void set(const Preference& to, cublasLtMatmulPreferenceAttributes_t name, auto value) {
  CUPOLA_LT(cublasLtMatmulPreferenceSetAttribute, to.get(), name, &value, sizeof value);
}

/// With its id, these define an algorithm. Each is read as the low bytes of a uint32_t.
struct Setting {
  const char* name;
  cublasLtMatmulAlgoConfigAttributes_t attribute;
  size_t bytes;
};
constexpr std::array<Setting, 8> kSettings{{
    {"tile", CUBLASLT_ALGO_CONFIG_TILE_ID, 4},
    {"stages", CUBLASLT_ALGO_CONFIG_STAGES_ID, 4},
    {"split_k", CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 4},
    {"reduction", CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, 4},
    {"swizzle", CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, 4},
    {"custom", CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, 4},
    {"inner_shape", CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2},
    {"cluster_shape", CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2},
}};

Json describe(const cublasLtMatmulAlgo_t& algorithm) {
  const auto get = [&](cublasLtMatmulAlgoConfigAttributes_t attribute, size_t bytes) {
    uint32_t value = 0;
    size_t written = 0;
    CUPOLA_LT(cublasLtMatmulAlgoConfigGetAttribute, &algorithm, attribute, &value, bytes, &written);
    return value;
  };
  Json saved{{"id", get(CUBLASLT_ALGO_CONFIG_ID, 4)}};
  for (const auto& [name, attribute, bytes] : kSettings) saved[name] = get(attribute, bytes);
  return saved;
}

cudaDataType_t data_type(DType dtype) {
  switch (dtype) {
    case DType::e4m3: return CUDA_R_8F_E4M3;
    case DType::f16: return CUDA_R_16F;
    case DType::bf16: return CUDA_R_16BF;
    case DType::f32: return CUDA_R_32F;
    case DType::f64: return CUDA_R_64F;
    default: fail<DeviceError>("cuBLASLt cannot multiply {}", long_name(dtype));
  }
}

/// A call's descriptors, at bound sizes. cuBLASLt is column-major, so it computes the transpose:
/// its A is our b, its B is our a, and its bias runs along our rows.
class Product {
 public:
  using Algorithm = cublasLtMatmulHeuristicResult_t;

  Product(CublasLtCall call, const Bindings& sizes, const Target& target)
      : call_(std::move(call)), errata_(target), k_(call_.k.evaluate(sizes)) {
    const int64_t batch = call_.batch.evaluate(sizes), element = size_of(call_.dtype);
    const int64_t result_element = size_of(call_.result_dtype());
    const Expr result_stride = call_.m * call_.n;
    leading_bytes_ = max(max(call_.a.leading, call_.b.leading) * element, call_.n * result_element)
                         .evaluate(sizes);
    if (errata_.misreads_overlapping_batches() &&
        (overlap(call_.a, call_.m, sizes) || overlap(call_.b, call_.n, sizes))) {
      calls_ = batch;
      call_.batch = 1;
      steps_ = evaluate(Shape{call_.a.batch_stride * element, call_.b.batch_stride * element,
                              result_stride * result_element},
                        sizes);
    }

    cublasLtMatmulDesc_t operation = nullptr;
    CUPOLA_LT(cublasLtMatmulDescCreate, &operation, arithmetic(), scale_type());
    operation_.reset(operation);
    set(operation_, CUBLASLT_MATMUL_DESC_TRANSA, call_.b.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(operation_, CUBLASLT_MATMUL_DESC_TRANSB, call_.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue());
    // The heuristics look at the bias's address, for its alignment only.
    if (call_.bias) set(operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t{kAlignment});
    if (is_fp8(call_.dtype))
      set(operation_, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, uintptr_t{kAlignment});
    if (is_fp8(call_.dtype) && call_.has_two_scales)
      set(operation_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, uintptr_t{kAlignment});

    a_ = layout(call_.a, call_.dtype, call_.m, call_.k, sizes);
    b_ = layout(call_.b, call_.dtype, call_.n, call_.k, sizes);
    result_ = layout({.leading = call_.n, .batch_stride = result_stride}, call_.result_dtype(),
                     call_.m, call_.n, sizes);
    if (batch > 1)
      result_alignment_ = std::gcd(kAlignment, result_stride.evaluate(sizes) * result_element);
  }

  /// The heuristics' picks that fit the call's workspace, but for those with known faults.
  [[nodiscard]] std::vector<Algorithm> search(cublasLtHandle_t handle, int count) const {
    // The faulty kernels need TMA's alignment, so claiming less brings up others.
    for (int64_t alignment : {kAlignment, kAlignment / 2}) {
      std::vector<Algorithm> found = picks(handle, std::max(count, kLeastPicks), alignment);
      std::erase_if(found, [&](const Algorithm& one) { return is_faulty(describe(one.algo)); });
      found.resize(std::min<size_t>(found.size(), count));
      if (!found.empty()) return found;
    }
    return {};
  }

  /// The algorithm that `describe` saved, if it serves these sizes within the call's workspace.
  [[nodiscard]] std::optional<Algorithm> restore(cublasLtHandle_t handle, const Json& saved) const {
    if (saved.is_null() || is_faulty(saved)) return std::nullopt;
    const cudaDataType_t type = data_type(call_.dtype), result = data_type(call_.result_dtype());
    cublasLtMatmulAlgo_t algorithm{};
    if (CUPOLA_LT_STATUS(cublasLtMatmulAlgoInit, handle, arithmetic(), scale_type(), type, type,
                         result, result, saved.at("id").get<int>(),
                         &algorithm) != CUBLAS_STATUS_SUCCESS) {
      return std::nullopt;
    }
    for (const auto& [name, attribute, bytes] : kSettings) {
      const auto value = saved.at(name).get<uint32_t>();
      CUPOLA_LT(cublasLtMatmulAlgoConfigSetAttribute, &algorithm, attribute, &value, bytes);
    }
    Algorithm checked{};
    if (CUPOLA_LT_STATUS(cublasLtMatmulAlgoCheck, handle, operation_.get(), b_.get(), a_.get(),
                         result_.get(), result_.get(), &algorithm,
                         &checked) != CUBLAS_STATUS_SUCCESS ||
        std::cmp_greater(checked.workspaceSize, call_.choice.workspace)) {
      return std::nullopt;
    }
    checked.algo = algorithm;  // The check leaves this field alone.
    return checked;
  }

  /// Writes to the descriptor, so the caller must hold the session.
  void run(cublasLtHandle_t handle, const cublasLtMatmulAlgo_t& algorithm,
           std::span<void* const> operands, Stream stream) const {
    static constexpr std::array<float, 2> kFloats{0, 1};
    static constexpr std::array<double, 2> kDoubles{0, 1};
    const auto factor = [&](bool is_one) -> const void* {
      if (call_.dtype == DType::f64) return &kDoubles[is_one];
      return &kFloats[is_one];
    };
    if (call_.bias) set(operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, operands[3]);
    if (is_fp8(call_.dtype)) {
      const int scale = 3 + call_.bias + call_.residual;
      set(operation_, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, operands[scale]);
      if (call_.has_two_scales)
        set(operation_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, operands[scale + 1]);
    }
    const int addend = !call_.residual ? 2 : call_.bias ? 4 : 3;
    void* workspace = call_.choice.workspace > 0 ? operands.back() : nullptr;
    for (int64_t i = 0; i < calls_; ++i) {
      const auto at = [&](int operand) {
        return static_cast<std::byte*>(operands[operand]) + i * steps_[std::min(operand, 2)];
      };
      CUPOLA_LT(cublasLtMatmul, handle, operation_.get(), factor(true), at(1), b_.get(), at(0),
                a_.get(), factor(call_.residual), at(addend), result_.get(), at(2), result_.get(),
                &algorithm, workspace, call_.choice.workspace, static_cast<cudaStream_t>(stream));
    }
  }

 private:
  static constexpr int kLeastPicks = 8;

  [[nodiscard]] std::vector<Algorithm> picks(cublasLtHandle_t handle, int count,
                                             int64_t most_alignment) const {
    cublasLtMatmulPreference_t created = nullptr;
    CUPOLA_LT(cublasLtMatmulPreferenceCreate, &created);
    const Preference wanted(created);
    set(wanted, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, call_.choice.workspace);
    // The other schemes round split-K's partial sums to the result's dtype.
    set(wanted, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    for (const auto& [name, alignment] :
         {std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, call_.b.alignment},
          std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, call_.a.alignment},
          std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, result_alignment_},
          std::pair{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, result_alignment_}}) {
      set(wanted, name, static_cast<uint32_t>(std::min(alignment, most_alignment)));
    }

    std::vector<Algorithm> found(count);
    const cublasStatus_t status = CUPOLA_LT_STATUS(
        cublasLtMatmulAlgoGetHeuristic, handle, operation_.get(), b_.get(), a_.get(), result_.get(),
        result_.get(), wanted.get(), count, found.data(), &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
    check_status(status, "cublasLtMatmulAlgoGetHeuristic");
    found.resize(count);
    std::erase_if(found, [](const Algorithm& one) { return one.state != CUBLAS_STATUS_SUCCESS; });
    return found;
  }

  [[nodiscard]] bool is_faulty(const Json& algorithm) const {
    return errata_.rules_out(algorithm.at("id"), algorithm.at("split_k"), k_, leading_bytes_);
  }

  /// Whether each of a batch's matrices starts before the one before it ends.
  [[nodiscard]] bool overlap(const CublasLtMatrix& matrix, Expr rows, const Bindings& sizes) const {
    const Expr runs = matrix.transposed ? call_.k : rows;
    return matrix.batch_stride.evaluate(sizes) < (runs * matrix.leading).evaluate(sizes);
  }

  [[nodiscard]] cudaDataType_t scale_type() const { return data_type(compute_type(call_.dtype)); }

  [[nodiscard]] cublasComputeType_t arithmetic() const {
    if (call_.dtype == DType::f64) return CUBLAS_COMPUTE_64F;
    return call_.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  }

  [[nodiscard]] cublasLtEpilogue_t epilogue() const {
    if (call_.relu) return call_.bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    return call_.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
  }

  [[nodiscard]] Layout layout(const CublasLtMatrix& matrix, DType dtype, Expr rows, Expr columns,
                              const Bindings& sizes) const {
    if (matrix.transposed) std::swap(rows, columns);
    cublasLtMatrixLayout_t created = nullptr;
    CUPOLA_LT(cublasLtMatrixLayoutCreate, &created, data_type(dtype), columns.evaluate(sizes),
              rows.evaluate(sizes), matrix.leading.evaluate(sizes));
    Layout layout(created);
    if (const int64_t batch = call_.batch.evaluate(sizes); batch > 1) {
      require<DeviceError>(std::in_range<int32_t>(batch), "cuBLASLt takes no batch of {}", batch);
      set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
      set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride.evaluate(sizes));
    }
    return layout;
  }

  CublasLtCall call_;
  CublasLtErrata errata_;
  int64_t k_, leading_bytes_ = 0;
  /// A batch may have to go a matrix at a time. Then a, b and the result move on by these bytes.
  int64_t calls_ = 1;
  Ints steps_{0, 0, 0};
  Operation operation_;
  Layout a_, b_, result_;
  int64_t result_alignment_ = kAlignment;
};

class ProductTask final : public Task {
 public:
  ProductTask(CublasLt& library, Product product, const cublasLtMatmulAlgo_t& algorithm)
      : library_(library), product_(std::move(product)), algorithm_(algorithm) {}

  void launch(std::span<void* const> operands, Stream stream) const override {
    const CublasLt::Session session(library_);
    product_.run(session->handle, algorithm_, operands, stream);
  }

 private:
  CublasLt& library_;
  Product product_;
  cublasLtMatmulAlgo_t algorithm_;
};

bool is_empty(const CublasLtCall& call, const Bindings& sizes) {
  return (call.batch * call.m * call.n).evaluate(sizes) == 0;
}

}  // namespace

int64_t cublaslt_version() { return static_cast<int64_t>(CUPOLA_LT_STATUS(cublasLtGetVersion)); }

std::vector<LibraryChoice> suggest(Gpu& gpu, const CublasLtCall& call, const Bindings& sizes,
                                   int count) {
  if (is_empty(call, sizes)) return {LibraryChoice{}};
  const CublasLt::Session session(CublasLt::of(gpu));
  const Product product(call, sizes, gpu.target());
  std::vector<LibraryChoice> choices;
  for (const Product::Algorithm& found : product.search(session->handle, count)) {
    Json saved = describe(found.algo);
    if (const auto restored = product.restore(session->handle, saved)) {
      const size_t workspace = std::max(found.workspaceSize, restored->workspaceSize);
      choices.push_back({std::move(saved), static_cast<int64_t>(workspace)});
    } else if (choices.empty()) {
      choices.emplace_back();  // The first pick can be had without a name.
    }
  }
  return choices;
}

std::shared_ptr<const Task> prepare_cublaslt(Gpu& gpu, const Step& step, const Bindings& sizes) {
  const auto call = step.parameters.get<CublasLtCall>();
  if (is_empty(call, sizes)) return std::make_shared<EmptyTask>();
  CublasLt& library = CublasLt::of(gpu);
  const CublasLt::Session session(library);
  Product product(call, sizes, gpu.target());
  auto algorithm = product.restore(session->handle, call.choice.algorithm);
  if (!algorithm) {
    const auto found = product.search(session->handle, 1);
    require<DeviceError>(!found.empty(),
                         "cuBLASLt has no algorithm on {} for a {} product with (batch, m, n, k) = "
                         "{}. Compile the model on this GPU, for these sizes.",
                         gpu.name(), long_name(call.dtype),
                         evaluate(Shape{call.batch, call.m, call.n, call.k}, sizes));
    algorithm = found[0];
  }
  return std::make_shared<ProductTask>(library, std::move(product), algorithm->algo);
}

}  // namespace cupola::cuda
