// The kinds of step that a GPU runs. driver/library_calls.h describes the libraries' parameters.

#include "cuda/step_kinds.h"

#include "cuda/driver/cublaslt.h"
#include "cuda/driver/cudnn.h"
#include "cuda/driver/cufft.h"
#include "cuda/driver/library_loop.h"
#include "cuda/driver/memsets.h"

namespace cupola::cuda {
namespace {

/// Appends the result, and what a library's call may have after it.
Reaches with_epilogue(Reaches reaches, const Ints& result, DType dtype, const Parameters& p) {
  p.expect(!result.empty());
  reaches.push_back(Reach::dense(result, dtype));
  if (p["bias"].get<bool>()) reaches.push_back(Reach::dense({result.back()}, dtype));
  if (p["residual"].get<bool>()) reaches.push_back(Reach::dense(result, dtype));
  if (is_fp8(p["dtype"]))
    reaches.insert(reaches.end(), p.flag("has_two_scales") ? 2 : 1, Reach::dense({}, DType::f32));
  if (const int64_t bytes = p.integer(p["choice"].at("workspace")); bytes > 0) {
    reaches.push_back({0, bytes});
  }
  return reaches;
}

Reaches cublaslt(const Parameters& p) {
  const int64_t batch = p.size("batch"), m = p.size("m"), n = p.size("n");
  const DType dtype = p["dtype"];
  const auto matrix = [&](const Json& layout, int64_t rows) {
    Ints strides{p.integer(layout.at("batch_stride")), p.integer(layout.at("leading")), 1};
    if (layout.at("transposed").get<bool>()) std::swap(strides[1], strides[2]);
    return Reach::strided({batch, rows, p.size("k")}, strides, dtype);
  };
  DType result = p.flag("widens") ? compute_type(dtype) : dtype;
  if (is_fp8(dtype)) result = p["scaled_to"];
  return with_epilogue({matrix(p["a"], m), matrix(p["b"], n)}, {batch, m, n}, result, p);
}

Reaches cudnn(const Parameters& p) {
  return with_epilogue(
      {Reach::dense(p.shape("x"), p["dtype"]), Reach::dense(p.shape("filter"), p["dtype"])},
      p.shape("result"), p["dtype"], p);
}

Reaches cufft(const Parameters& p) {
  const Ints lengths = p.shape("lengths");
  const DType dtype = p["dtype"];
  p.expect(!lengths.empty() && lengths.size() <= 3 && (dtype == DType::f32 || dtype == DType::f64));
  (void)Reach::dense(lengths, dtype);  // Their product does not overflow.
  const CufftCall call{.transform = p["transform"], .lengths = to_shape(lengths)};
  Reaches reaches;
  for (Expr floats : call.floats()) {
    reaches.push_back(Reach::dense({p.size("batch"), floats.value()}, dtype));
    reaches.back().alignment = 2 * size_of(dtype);
  }
  reaches.push_back({0, p.size("workspace"), kOwnAlignment});
  return reaches;
}

std::shared_ptr<const Task> kernel_task(Device& device, const Step& step, std::string_view cubin,
                                        const Bindings& sizes) {
  return std::make_shared<KernelTask>(static_cast<Gpu&>(device), step, cubin, sizes);
}

template <auto kPrepare>
std::shared_ptr<const Task> library_task(Device& device, const Step& step, std::string_view cubin,
                                         const Bindings& sizes) {
  auto& gpu = static_cast<Gpu&>(device);
  auto call = kPrepare(gpu, step, sizes);
  return cubin.empty() ? call : std::make_shared<ClearingTask>(gpu, call, cubin);
}

}  // namespace

const StepKinds& step_kinds() {
  // Never destroyed, as an engine may outlive the other statics.
  static const auto& kinds = *new StepKinds{{
      {"cuda.kernel", nullptr, kernel_task},
      {"cuda.cublaslt", cublaslt, library_task<prepare_cublaslt>},
      {"cuda.cudnn", cudnn, library_task<prepare_cudnn>},
      {CufftCall::kKind, cufft, library_task<prepare_cufft>},
      {LibraryLoop::kKind, nullptr, prepare_loop},
  }};
  return kinds;
}

}  // namespace cupola::cuda
