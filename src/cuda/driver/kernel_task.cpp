#include "cuda/driver/kernel_task.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "base/check.h"
#include "base/hash.h"
#include "cuda/driver/persistent_grid.h"

namespace cupola::cuda {
namespace {

std::optional<int64_t> argument_of(const Json& argument, const std::string& entry,
                                   const Bindings& sizes) {
  const std::string type = argument.at("type");
  if (type == "pointer") return std::nullopt;
  if (argument.contains("bits")) return static_cast<int64_t>(argument["bits"].get<uint64_t>());
  require<EngineFileError>(type == "i32" || type == "i64", "a size cannot be of type {:?}", type);
  const int64_t size = argument.at("size").get<Expr>().evaluate(sizes);
  require<InputError>(type == "i64" || std::in_range<int32_t>(size),
                      "at these sizes the kernel '{}' would be given {}, but it takes 32 bits. "
                      "Compile the model for a range that has these sizes.",
                      entry, size);
  return size;
}

/// Our own kernels list only their sizes. Any other lists its pointers too.
std::vector<std::optional<int64_t>> arguments_of(const Step& step, const Bindings& sizes) {
  const Json& parameters = step.parameters;
  std::vector<std::optional<int64_t>> arguments;
  if (!parameters.contains("arguments")) {
    for (Expr size : parameters.at("sizes").get<Shape>())
      arguments.emplace_back(size.evaluate(sizes));
    return arguments;
  }
  for (const Json& argument : parameters["arguments"]) {
    arguments.push_back(argument_of(argument, parameters.at("entry"), sizes));
  }
  const auto pointers = std::ranges::count_if(arguments, std::logical_not());
  require<EngineFileError>(pointers == std::ssize(step.operands),
                           "a kernel's pointers and its operands differ in number");
  return arguments;
}

}  // namespace

struct KernelTask::Module {
  Module(CUcontext owner, std::string_view cubin) : context(owner) {
    const std::string aligned(cubin);  // In a mapped file it may start at any byte.
    CUPOLA_CU(cuModuleLoadData, &module, aligned.data());
  }
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module() {
    const ContextScope scope(context);
    CUPOLA_CU_QUIETLY(cuModuleUnload, module);
  }

  CUcontext context;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
};

std::shared_ptr<const KernelTask::Module> KernelTask::load(Gpu& gpu, std::string_view cubin,
                                                           const std::string& entry,
                                                           unsigned shared_bytes,
                                                           bool prefers_cache) {
  // By content: engines from other versions may give one name to other code.
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<const Module>> loaded;
  const std::string key = fmt::format("{} {} {} {} {}", gpu.ordinal(), digest(cubin), entry,
                                      shared_bytes, prefers_cache);
  const std::scoped_lock lock(mutex);
  if (auto module = loaded[key].lock()) return module;
  std::erase_if(loaded, [](const auto& entry) { return entry.second.expired(); });

  const ContextScope scope(gpu.context());
  auto module = std::make_shared<Module>(gpu.context(), cubin);
  CUPOLA_CU(cuModuleGetFunction, &module->function, module->module, entry.c_str());
  CUPOLA_CU(cuFuncSetAttribute, module->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            static_cast<int>(shared_bytes));
  // Kernels can share a multiprocessor, and so overlap, only if they split its cache alike.
  if (!prefers_cache) {
    CUPOLA_CU(cuFuncSetAttribute, module->function,
              CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  }
  loaded[key] = module;
  return module;
}

KernelTask::KernelTask(Gpu& gpu, const Step& step, std::string_view cubin, const Bindings& sizes)
    : arguments_(arguments_of(step, sizes)),
      grid_(evaluate(step.parameters.at("grid").get<Shape>(), sizes)),
      threads_(step.parameters.at("threads")),
      shared_bytes_(step.parameters.at("shared_bytes")),
      cluster_(step.parameters.at("cluster")),
      is_cooperative_(step.parameters.value("cooperative", false)),
      may_overlap_(step.parameters.value("overlaps", true)),
      module_(load(gpu, cubin, step.parameters.value("entry", "kernel"), shared_bytes_,
                   step.parameters.value("prefers_cache", false))) {
  const int places = cluster_ > 1 ? clusters_at_once(gpu) : gpu.target().multiprocessors;
  require<DeviceError>(places > 0,
                       "{} has no room for a cluster of {} blocks, which this engine needs. "
                       "Compile the model on this GPU, with an optimization_level of 1 or more.",
                       gpu.name(), cluster_);
  if (step.parameters.contains("persistent")) {
    const auto grid = step.parameters["persistent"].get<PersistentGrid>();
    require<EngineFileError>(grid.unit > 0, "a persistent kernel has no workers");
    grid_.at(0) = grid.workers(places).evaluate(sizes) * cluster_;
  }
  require<DeviceError>(!is_cooperative_ || grid_.at(0) <= places,
                       "this engine needs {} multiprocessors at once, and {} has {}. Compile the "
                       "model on this GPU.",
                       grid_.at(0), gpu.name(), places);
  require<DeviceError>(grid_.at(0) <= INT_MAX && std::max(grid_.at(1), grid_.at(2)) <= USHRT_MAX,
                       "these sizes need a grid of {} blocks, which is more than CUDA allows",
                       grid_);
  for (const TensorMap& map : step.parameters.value("tensor_maps", std::vector<TensorMap>())) {
    require<EngineFileError>(0 <= map.operand && map.operand < std::ssize(step.operands),
                             "a tensor map names an operand that its kernel lacks");
    maps_.emplace_back(map, sizes);
  }
}

/// With at most a block on each multiprocessor. Clusters cannot span the GPU's groups of those.
int KernelTask::clusters_at_once(const Gpu& gpu) const {
  CUlaunchAttribute attribute = grouping().value();
  const CUlaunchConfig config{cluster_,      1,       1,          threads_, 1, 1,
                              shared_bytes_, nullptr, &attribute, 1};
  const ContextScope scope(module_->context);
  int clusters = 0;
  CUPOLA_CU(cuOccupancyMaxActiveClusters, &clusters, module_->function, &config);
  return std::min(clusters, std::max<int>(gpu.target().multiprocessors / cluster_, 1));
}

bool KernelTask::is_empty() const { return std::ranges::min(grid_) <= 0; }

void KernelTask::follow(std::span<void* const> operands, Arguments& arguments) const {
  for (size_t i = 0; i < maps_.size(); ++i) {
    void* const address = operands[maps_[i].operand()];
    if (std::exchange(arguments.mapped[i], address) != address) {
      maps_[i].encode(arguments.maps[i], address);
    }
  }
}

CUDA_KERNEL_NODE_PARAMS KernelTask::node(std::span<void* const> operands,
                                         Arguments& arguments) const {
  auto& [table, maps, mapped] = arguments;
  maps.resize(maps_.size());
  mapped.resize(maps_.size());
  follow(operands, arguments);
  table.reserve(operands.size() + arguments_.size() + maps.size());
  // Operands that the step does not list come first. The driver's own steps name none at all.
  const auto listed = std::ranges::count_if(arguments_, std::logical_not());
  void* const* operand = operands.data();
  while (operand != operands.data() + operands.size() - listed) {
    table.push_back(const_cast<void**>(operand++));
  }
  for (const std::optional<int64_t>& scalar : arguments_) {
    table.push_back(const_cast<void*>(scalar ? static_cast<const void*>(&*scalar) : operand++));
  }
  for (CUtensorMap& map : maps) table.push_back(&map);
  return {.func = module_->function,
          .gridDimX = static_cast<unsigned>(grid_[0]),
          .gridDimY = static_cast<unsigned>(grid_[1]),
          .gridDimZ = static_cast<unsigned>(grid_[2]),
          .blockDimX = threads_,
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = shared_bytes_,
          .kernelParams = table.data()};
}

std::optional<CUlaunchAttribute> KernelTask::grouping() const {
  CUlaunchAttribute attribute{};
  if (is_cooperative_) {
    attribute.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attribute.value.cooperative = 1;
    return attribute;
  }
  if (cluster_ == 1) return std::nullopt;
  attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attribute.value.clusterDim = {cluster_, 1, 1};
  return attribute;
}

void KernelTask::launch(std::span<void* const> operands, Stream stream) const {
  if (is_empty()) return;
  std::optional<CUlaunchAttribute> attribute = grouping();
  const ContextScope scope(module_->context);
  Arguments arguments;
  const CUDA_KERNEL_NODE_PARAMS p = node(operands, arguments);
  const CUlaunchConfig config{p.gridDimX,
                              p.gridDimY,
                              p.gridDimZ,
                              p.blockDimX,
                              p.blockDimY,
                              p.blockDimZ,
                              p.sharedMemBytes,
                              static_cast<CUstream>(stream),
                              attribute ? &*attribute : nullptr,
                              attribute ? 1U : 0U};
  CUPOLA_CU(cuLaunchKernelEx, &config, p.func, p.kernelParams, nullptr);
}

}  // namespace cupola::cuda
