#include "cuda/driver/cudnn.h"

#include <algorithm>
#include <list>
#include <numeric>
#include <set>

#include "base/check.h"
#include "cuda/driver/cudnn_operations.h"
#include "cuda/driver/library_session.h"

namespace cupola::cuda {
namespace {

using cudnn::Descriptor;

constexpr int64_t kMostNotes = 32, kMostConfigurations = 128;

/// An engine with its knobs set, ready to execute.
struct ExecutionPlan {
  Descriptor descriptor;
  LibraryChoice choice;
};

/// The plans most recently used. Equal layers share one, as do a proposal and its trials.
class PlanCache {
 public:
  std::optional<ExecutionPlan> find(const CudnnCall& call) {
    const auto found = std::ranges::find(entries_, key(call), &Entry::first);
    if (found == entries_.end() || found->second.choice.workspace > call.choice.workspace) {
      return std::nullopt;
    }
    entries_.splice(entries_.begin(), entries_, found);
    return found->second;
  }

  void add(const CudnnCall& call, const ExecutionPlan& plan) {
    entries_.emplace_front(key(call), plan);
    if (entries_.size() > kCapacity) entries_.pop_back();
  }

 private:
  using Entry = std::pair<std::string, ExecutionPlan>;
  static constexpr size_t kCapacity = 1024;

  /// A plan serves any step that gives it enough workspace.
  static std::string key(CudnnCall call) {
    call.choice.workspace = 0;
    return Json(call).dump();
  }

  std::list<Entry> entries_;
};

struct CudnnState {
  CudnnState() { CUPOLA_CUDNN(cudnnCreate, &handle); }
  cudnnHandle_t handle = nullptr;
  PlanCache plans;
};
using Cudnn = PerGpu<CudnnState>;

/// Whether an engine is precompiled, deterministic, and as precise as the call asks.
bool is_allowed(const Descriptor& engine, const CudnnCall& call) {
  const auto is_too_loose = [&](cudnnBackendNumericalNote_t note) {
    switch (note) {
      case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
      case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
      case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION: return true;
      case CUDNN_NUMERICAL_NOTE_TENSOR_CORE: return call.dtype == DType::f32 && !call.tf32;
      // Their transforms amplify rounding by more than 16 bits can spare.
      case CUDNN_NUMERICAL_NOTE_FFT:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD: return is_half(call.dtype);
      default: return false;
    }
  };
  const auto numerics =
      engine.values<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, kMostNotes);
  const auto behavior =
      engine.values<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, kMostNotes);
  return std::ranges::none_of(numerics, is_too_loose) &&
         std::ranges::count(behavior, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0;
}

/// An engine configuration as plain data.
Json describe(const Descriptor& configuration) {
  const Descriptor engine =
      configuration.parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  std::map<int, int64_t> knobs;
  for (const Descriptor& knob :
       configuration.parts(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
                           CUDNN_KNOB_TYPE_COUNTS)) {
    knobs[knob.value<cudnnBackendKnobType_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE)] =
        knob.value<int64_t>(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  }
  return {{"engine", engine.value<int64_t>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX)}, {"knobs", knobs}};
}

/// Makes the plans for a call whose sizes are constants. cuDNN says that it does not support
/// something by failing to finalize it, with any of several statuses, so a failure here is a no.
class Planner {
 public:
  /// Throws DeviceError if cuDNN rejects the call itself.
  Planner(cudnnHandle_t handle, const CudnnCall& call)
      : handle_(handle), call_(call), graph_(cudnn::operation_graph(handle, call)) {}

  /// The plan for an algorithm, if that is allowed and serves the call within its workspace.
  [[nodiscard]] std::optional<ExecutionPlan> restore(const Json& algorithm) const try {
    if (algorithm.is_null()) return std::nullopt;
    const Descriptor engine =
        Descriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR)
            .set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph_)
            .set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, algorithm.at("engine").get<int64_t>())
            .finalize();
    if (!is_allowed(engine, call_)) return std::nullopt;
    std::vector<Descriptor> knobs;
    for (const auto& [type, value] : algorithm.at("knobs").get<std::map<int, int64_t>>()) {
      knobs.push_back(
          Descriptor(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
              .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, static_cast<cudnnBackendKnobType_t>(type))
              .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, value)
              .finalize());
    }
    const Descriptor configuration = Descriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)
                                         .set(CUDNN_ATTR_ENGINECFG_ENGINE, engine)
                                         .set(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knobs)
                                         .finalize();
    const Descriptor plan = Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                                .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)
                                .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle_)
                                .finalize();
    const auto workspace = plan.value<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
    if (workspace > call_.choice.workspace) return std::nullopt;
    return ExecutionPlan{plan, {algorithm, workspace}};
  } catch (const DeviceError&) {
    return std::nullopt;
  }

  /// The first `count` plans that the heuristics lead to. Each is made from its description, so a
  /// loaded engine gets just what was tuned. The fallback list is slow, but takes almost any call.
  [[nodiscard]] std::vector<ExecutionPlan> search(int count, bool with_fallback) const {
    std::vector<ExecutionPlan> plans;
    std::set<Json> seen;
    const auto take = [&](cudnnBackendHeurMode_t mode) {
      for (const Descriptor& configuration : configurations(mode)) {
        const auto [algorithm, is_new] = seen.insert(describe(configuration));
        if (auto plan = is_new ? restore(*algorithm) : std::nullopt) plans.push_back(*plan);
        if (std::ssize(plans) == count) return;
      }
    };
    take(CUDNN_HEUR_MODE_A);
    if (with_fallback && std::ssize(plans) < count) take(CUDNN_HEUR_MODE_FALLBACK);
    return plans;
  }

 private:
  [[nodiscard]] std::vector<Descriptor> configurations(cudnnBackendHeurMode_t mode) const try {
    return Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
        .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph_)
        .set(CUDNN_ATTR_ENGINEHEUR_MODE, mode)
        .finalize()
        .parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
               kMostConfigurations);
  } catch (const DeviceError&) {
    return {};
  }

  cudnnHandle_t handle_;
  const CudnnCall& call_;
  Descriptor graph_;
};

class ConvolutionTask final : public Task {
 public:
  ConvolutionTask(Cudnn& library, Descriptor plan, const CudnnCall& call)
      : library_(library),
        plan_(std::move(plan)),
        ids_(3 + call.bias + call.residual),
        has_workspace_(call.choice.workspace > 0) {
    std::iota(ids_.begin(), ids_.end(), 0);
  }

  void launch(std::span<void* const> operands, Stream stream) const override {
    const Cudnn::Session session(library_);
    void* workspace = has_workspace_ ? operands.back() : nullptr;
    const Descriptor addresses =
        Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
            .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids_)
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS,
                 std::vector(operands.begin(), operands.begin() + std::ssize(ids_)))
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace)
            .finalize();
    CUPOLA_CUDNN(cudnnSetStream, session->handle, static_cast<cudaStream_t>(stream));
    CUPOLA_CUDNN(cudnnBackendExecute, session->handle, plan_.get(), addresses.get());
  }

 private:
  Cudnn& library_;
  Descriptor plan_;
  Ints ids_;
  bool has_workspace_;
};

CudnnCall bound(CudnnCall call, const Bindings& sizes) {
  for (Shape* shape :
       {&call.x, &call.filter, &call.result, &call.padding, &call.strides, &call.dilations}) {
    *shape = to_shape(evaluate(*shape, sizes));
  }
  return call;
}

}  // namespace

int64_t cudnn_version() {
  return static_cast<int64_t>(CUPOLA_FUNCTION(cudnn::library, cudnnGetVersion)());
}

std::vector<LibraryChoice> suggest(Gpu& gpu, const CudnnCall& call, const Bindings& sizes,
                                   int count) {
  const CudnnCall sized = bound(call, sizes);
  if (element_count(sized.result) == 0) return {LibraryChoice{}};
  const Cudnn::Session session(Cudnn::of(gpu));
  std::optional<Planner> planner;
  try {
    planner.emplace(session->handle, sized);
  } catch (const DeviceError&) {
    return {};
  }
  // A fused call that only the fallback list takes is better left unfused.
  std::vector<LibraryChoice> choices;
  for (const ExecutionPlan& plan : planner->search(count, /*with_fallback=*/!call.bias)) {
    CudnnCall chosen = sized;
    chosen.choice = choices.emplace_back(plan.choice);
    session->plans.add(chosen, plan);
  }
  return choices;
}

std::shared_ptr<const Task> prepare_cudnn(Gpu& gpu, const Step& step, const Bindings& sizes) {
  const CudnnCall call = bound(step.parameters.get<CudnnCall>(), sizes);
  if (element_count(call.result) == 0) return std::make_shared<EmptyTask>();
  Cudnn& library = Cudnn::of(gpu);
  const Cudnn::Session session(library);
  std::optional<ExecutionPlan> plan = session->plans.find(call);
  if (!plan) {
    const Planner planner(session->handle, call);
    plan = planner.restore(call.choice.algorithm);
    if (!plan) {
      const auto found = planner.search(1, /*with_fallback=*/true);
      require<DeviceError>(!found.empty(),
                           "cuDNN has no engine on {} to convolve {}{} by {}, channels last. "
                           "Compile the model on this GPU, for these sizes.",
                           gpu.name(), call.dtype, call.x, call.filter);
      plan = found[0];
    }
    session->plans.add(call, *plan);
  }
  return std::make_shared<ConvolutionTask>(library, plan->descriptor, call);
}

}  // namespace cupola::cuda
