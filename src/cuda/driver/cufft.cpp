#include "cuda/driver/cufft.h"

#include <algorithm>
#include <bit>

#include "base/check.h"
#include "cuda/driver/library_session.h"
#include "cuda/driver/toolkit.h"

// The part of cuFFT's interface that is used here, which spares the build its header.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
int cufftCreate(int* plan);
int cufftDestroy(int plan);
int cufftSetAutoAllocation(int plan, int allocates);
int cufftMakePlanMany64(int plan, int rank, long long* lengths, long long* input_shape,
                        long long input_stride, long long input_distance, long long* output_shape,
                        long long output_stride, long long output_distance, int type,
                        long long batch, size_t* workspace);
int cufftSetWorkArea(int plan, void* workspace);
int cufftSetStream(int plan, CUstream stream);
int cufftXtExec(int plan, void* input, void* output, int sign);
}
// NOLINTEND(readability-identifier-naming)

namespace cupola::cuda {
namespace {

const Library& cufft() {
  static const Library library = open_component(Component::cufft);
  return library;
}

void check_status(int status, const char* call) {
  constexpr int kAllocationFailed = 2;
  require<OutOfMemory>(status != kAllocationFailed, "{} ran out of memory", call);
  require<DeviceError>(status == 0, "{} failed with the cufftResult {}", call, status);
}

#define CUPOLA_CUFFT(name, ...) check_status(CUPOLA_FUNCTION(cufft, name)(__VA_ARGS__), #name)

/// A cufftType.
int type_of(Transform transform, DType dtype) {
  constexpr int kC2C = 0x29, kR2C = 0x2a, kC2R = 0x2c, kDouble = 0x40;
  const int single = transform == Transform::from_real ? kR2C
                     : transform == Transform::to_real ? kC2R
                                                       : kC2C;
  return dtype == DType::f64 ? single + kDouble : single;
}

/// It has no workspace of its own, so any number of streams can share it.
class FftPlan {
 public:
  explicit FftPlan(CUcontext context) : context_(context) { CUPOLA_CUFFT(cufftCreate, &handle_); }
  FftPlan(const FftPlan&) = delete;
  FftPlan& operator=(const FftPlan&) = delete;
  ~FftPlan() {
    const ContextScope scope(context_);
    const BesideCapture beside;
    (void)CUPOLA_FUNCTION(cufft, cufftDestroy)(handle_);
  }

  void make(int type, const Ints& lengths, int64_t batch) {
    std::vector<long long> sizes(lengths.begin(), lengths.end());
    CUPOLA_CUFFT(cufftSetAutoAllocation, handle_, 0);
    CUPOLA_CUFFT(cufftMakePlanMany64, handle_, static_cast<int>(sizes.size()), sizes.data(),
                 nullptr, 1, 1, nullptr, 1, 1, type, batch, &workspace_);
  }

  [[nodiscard]] int64_t workspace() const { return static_cast<int64_t>(workspace_); }

  void run(void* input, void* output, void* workspace, int sign, Stream stream) const {
    const ContextScope scope(context_);
    const std::scoped_lock lock(mutex_);
    CUPOLA_CUFFT(cufftSetStream, handle_, static_cast<CUstream>(stream));
    CUPOLA_CUFFT(cufftSetWorkArea, handle_, workspace);
    CUPOLA_CUFFT(cufftXtExec, handle_, input, output, sign);
  }

 private:
  CUcontext context_;
  int handle_ = 0;
  size_t workspace_ = 0;
  mutable std::mutex mutex_;
};

/// Making a plan takes far longer than running it, and destroying one waits for the GPU.
struct Plans {
  static constexpr size_t kMostIdle = 256;

  std::map<std::tuple<int, Ints, int64_t>, std::shared_ptr<FftPlan>> known;
};

std::shared_ptr<const FftPlan> plan_for(Gpu& gpu, int type, const Ints& lengths, int64_t batch) {
  const PerGpu<Plans>::Session session(PerGpu<Plans>::of(gpu));
  auto& known = session->known;
  const std::tuple key{type, lengths, batch};
  if (const auto found = known.find(key); found != known.end()) return found->second;
  const auto is_idle = [](const auto& entry) { return entry.second.use_count() == 1; };
  if (std::cmp_greater(std::ranges::count_if(known, is_idle), Plans::kMostIdle)) {
    std::erase_if(known, is_idle);
  }
  auto plan = std::make_shared<FftPlan>(gpu.context());
  plan->make(type, lengths, batch);
  return known[key] = plan;
}

class FftTask final : public Task {
 public:
  FftTask(Gpu& gpu, const CufftCall& call, const Bindings& sizes)
      : batch_(call.batch.evaluate(sizes)), part_(batch_), bytes_(evaluate(call.floats(), sizes)) {
    for (int64_t& floats : bytes_) floats *= size_of(call.dtype);
    const Transform transform = parse_transform(call.transform);
    sign_ = transform == Transform::forward || transform == Transform::from_real ? -1 : 1;
    const Ints lengths = evaluate(call.lengths, sizes);
    const int64_t room = call.workspace.evaluate(sizes);
    const auto plan = [&](int64_t count) {
      return plan_for(gpu, type_of(transform, call.dtype), lengths, count);
    };
    for (;; part_ = static_cast<int64_t>(std::bit_floor<uint64_t>(part_ - 1))) {
      whole_ = plan(part_);
      rest_ = batch_ % part_ == 0 ? whole_ : plan(batch_ % part_);
      if (std::max(whole_->workspace(), rest_->workspace()) <= room) return;
      // Parts are even, so that each starts aligned as a complex number.
      require<DeviceError>(part_ > 2,
                           "cuFFT needs more workspace on {} for a transform of {} points than "
                           "this engine has. Compile the model on this GPU.",
                           gpu.name(), lengths);
    }
  }

  void launch(std::span<void* const> operands, Stream stream) const override {
    for (int64_t first = 0; first < batch_; first += part_) {
      const auto at = [&](int i) {
        return static_cast<std::byte*>(operands[i]) + first * bytes_[i];
      };
      (first + part_ <= batch_ ? whole_ : rest_)->run(at(0), at(1), operands[2], sign_, stream);
    }
  }

 private:
  int64_t batch_, part_;
  Ints bytes_;
  int sign_ = 0;
  std::shared_ptr<const FftPlan> whole_, rest_;
};

bool is_empty(const CufftCall& call, const Bindings& sizes) {
  return (call.batch * element_count(call.lengths)).evaluate(sizes) == 0;
}

}  // namespace

std::array<Expr, 2> CufftCall::floats() const {
  const Expr points = element_count(lengths);
  Shape halved = lengths;
  halved.back() = halved.back() / 2 + 1;
  switch (parse_transform(transform)) {
    case Transform::from_real: return {points, element_count(halved) * 2};
    case Transform::to_real: return {element_count(halved) * 2, points};
    default: return {points * 2, points * 2};
  }
}

int64_t cufft_workspace(Gpu& gpu, const CufftCall& call) {
  if (is_empty(call, {})) return 0;
  const int type = type_of(parse_transform(call.transform), call.dtype);
  const BesideCapture beside;
  return plan_for(gpu, type, evaluate(call.lengths), call.batch.value())->workspace();
}

std::shared_ptr<const Task> prepare_cufft(Gpu& gpu, const Step& step, const Bindings& sizes) {
  const auto call = step.parameters.get<CufftCall>();
  if (is_empty(call, sizes)) return std::make_shared<EmptyTask>();
  return std::make_shared<FftTask>(gpu, call, sizes);
}

}  // namespace cupola::cuda
