#include "engine/engine.h"

#include "base/check.h"
#include "engine/evaluate.h"
#include "engine/places.h"
#include "engine/rebuild.h"
#include "engine/refit.h"
#include "passes/dequantized.h"
#include "passes/passes.h"

namespace cupola {
namespace {

/// Reads stored tensors for an Executable. A mapped one leaves memory whenever one is asked for,
/// so that loading never holds a second copy of them all.
class Reader {
 public:
  explicit Reader(const HostTensors& tensors) : tensors_(tensors) {}
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { last_.evict(); }

  std::string_view operator()(const std::string& name) {
    std::exchange(last_, tensors_.at(name).bytes).evict();
    return last_.view;
  }

 private:
  const HostTensors& tensors_;
  Bytes last_;
};

void check_fresh(const HostTensors& tensors) {
  for (const auto& [name, tensor] : tensors) {
    require<EngineFileError>(
        !tensor.bytes.is_stale(),
        "the file that this engine was loaded from has been overwritten, and "
        "its weights with it. The engine still runs, but load it anew for this.");
  }
}

HostTensors updated(HostTensors weights, const HostTensors& folded) {
  for (const auto& [name, tensor] : folded) {
    require(weights.contains(name) && weights[name].type == tensor.type,
            "these weights were folded for another engine");
    weights[name] = tensor;
  }
  check_fresh(weights);
  return weights;
}

bool reads_any(const Graph& graph, const std::set<std::string>& weights) {
  return std::ranges::any_of(graph.nodes, [&](const Node& node) {
    return node.op == Op::weight && weights.contains(node.text("name"));
  });
}

}  // namespace

CompiledModel::CompiledModel(Contents contents, Device* device,
                             std::optional<std::string> replanned, WeightPool* pool)
    : contents_(std::move(contents)), signature_(plan()), replanned_(std::move(replanned)) {
  const Executable::Borrowed borrowed = pool ? pool->lend(contents_) : Executable::Borrowed();
  for (const auto& [index, memory] : borrowed)
    borrowed_bytes_ += aligned(plan().weights[index].bytes);
  if (device) {
    Reader reader(contents_.weights);
    executable_ = std::make_shared<Executable>(plan(), contents_.binaries, *device,
                                               std::ref(reader), std::set<std::string>(), borrowed);
  }
  if (pool) pool->add(contents_, executable_);
}

std::shared_ptr<CompiledModel> CompiledModel::compile(const Model& model,
                                                      const CompileOptions& options) {
  PlanOptions planning = options_for(options.place);
  planning.usual = model.usual;
  planning.level = options.level;
  planning.progress = options.progress;
  planning.supplied = model.code;

  const std::set<std::string> live = model.is_live ? model.state_keys : std::set<std::string>();
  const auto is_sure = [&](const Graph& condition) {
    return !reads_any(condition, live) && holds(condition, model.weights);
  };
  const PassContext context{options.precision, is_sure, options.without, live};
  const auto [graph, recipe] =
      fold_constants(optimize(model.graph, context), model.state_keys, model.is_live);
  require<UnsupportedError>(
      options.may_widen_fp8 || planning.backend.has_fp8(planning.target) || !multiplies_fp8(graph),
      "the model multiplies in FP8, which needs a GPU of sm_89 or later, and the target is {}. "
      "Quantise it to INT8, or its weights alone to FP8. Or compile it with target=\"sm_89\": "
      "an older GPU runs the saved file with the same arithmetic in 16 bits.",
      planning.target.limits.empty() ? planning.target.architecture : planning.target.limits);
  if (model.shares_weights) planning.live = {recipe.names.begin(), recipe.names.end()};
  if (model.is_live) planning.live = unchanged_by(recipe);

  Contents contents{graph, recipe, options.level, {}, constants_for_refit(recipe, model.weights)};
  keep_source(contents, recipe, model, options);
  const std::vector<HostTensor> folded =
      evaluate_constants(recipe.graph, model.weights, model.owned);
  for (size_t i = 0; i < folded.size(); ++i) contents.weights[recipe.names[i]] = folded[i];

  Planned planned =
      make_plan(graph, contents.weights, options.adjust ? options.adjust(planning) : planning);
  contents.plan = std::move(planned.plan);
  contents.plan.input_names = model.input_names;
  contents.binaries = std::move(planned.binaries);
  return std::make_shared<CompiledModel>(std::move(contents),
                                         model.is_live ? nullptr : planning.device);
}

Contents CompiledModel::contents() const {
  require(!live_, "the engine has live weights, so it holds none to give");
  const std::scoped_lock lock(mutex_.get());
  check_fresh(contents_.weights);
  check_fresh(contents_.constants);
  return contents_;
}

Json CompiledModel::describe(const Bindings& sizes) const {
  const Variant& variant = plan().variant(sizes);
  const MemoryPlan memory = plan_memory(variant, sizes);
  Json steps = Json::array();
  for (const Step& step : variant.steps) {
    steps.emplace_back(step.note).update({{"kind", step.kind},
                                          {"flops", step.note.flops.evaluate(sizes)},
                                          {"bytes", step.note.bytes.evaluate(sizes)}});
  }
  const int64_t weights =
      live_ ? own_bytes(*executable_, *live_->recipe) : weight_bytes(plan()) - borrowed_bytes_;
  std::vector<Ints> input_shapes;
  for (const Type& type : plan().inputs) input_shapes.push_back(evaluate(type.shape, sizes));
  return {{"target", plan().target},
          {"usual", plan().usual},
          {"input_shapes", input_shapes},
          {"specifications", executable_ ? executable_->device().specifications() : Json::object()},
          {"memory",
           {{"weights", weights},
            {"activations", memory.activations},
            {"workspace", memory.workspace}}},
          {"steps", steps},
          {"replanned", replanned_ ? Json(*replanned_) : Json()}};
}

Recipe CompiledModel::recipe() const {
  const std::scoped_lock lock(mutex_.get());
  Recipe recipe;
  explain_damage("cannot refit the engine", [&] { recipe = contents_.read_recipe(); });
  return recipe;
}

std::map<std::string, Type> CompiledModel::state_types() const {
  return cupola::state_types(recipe());
}

HostTensors CompiledModel::fold(const HostTensors& state) const {
  check_fresh(contents_.constants);
  return fold_again(recipe(), contents_.constants, state);
}

void CompiledModel::refit(const HostTensors& folded) {
  require(!live_, "the engine has live weights, so it holds none to replace");
  const std::scoped_lock lock(mutex_.get());
  HostTensors weights = updated(contents_.weights, folded);
  if (executable_) {
    Reader reader(weights);
    executable_->replace_weights(std::ref(reader));
  }
  const NoFork no_fork;
  contents_.weights.swap(weights);
}

std::shared_ptr<CompiledModel> CompiledModel::copy(const HostTensors& folded,
                                                   WeightPool* pool) const {
  require(!live_ || !folded.empty() || live_->lent.empty(), "a live engine has no weights to copy");
  Contents own = live_ ? contents_ : contents();
  own.weights = updated(std::move(own.weights), folded);
  if (pool && own.identities.empty()) own.identities = identities_of(own, recipe());
  Device* device = executable_ ? &executable_->device() : nullptr;
  return std::make_shared<CompiledModel>(std::move(own), device, replanned_, pool);
}

std::shared_ptr<CompiledModel> CompiledModel::as_live(Device& device,
                                                      const AxisOrders& orders) const {
  const Recipe steps = recipe();
  const auto engine = std::make_shared<CompiledModel>(contents(), nullptr, replanned_);
  Contents& own = engine->contents_;
  const LivePlan& live = engine->live_.emplace(plan_live(own, steps, orders, device));
  std::set<std::string> lent;
  for (const auto& [name, place] : live.lent) lent.insert(name);
  {
    Reader reader(own.weights);
    engine->executable_ =
        std::make_shared<Executable>(own.plan, own.binaries, device, std::ref(reader), lent);
  }
  for (const std::string& name : changed_by_state(steps)) own.weights.at(name).bytes = {};
  return engine;
}

}  // namespace cupola
