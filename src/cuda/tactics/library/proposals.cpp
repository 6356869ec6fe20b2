#include "cuda/tactics/library/proposals.h"

#include <algorithm>
#include <set>

#include "cuda/tactics/common/cost.h"

namespace cupola::cuda {
namespace {

/// Times as multiples of the roofline.
constexpr double kAlignedFactor = 1.3, kMisalignedFactor = 3.5, kGenericFactor = 1.3;
/// Each place down the heuristics' list adds this share, so that a form's tenth algorithm comes
/// after the first of a form that looks somewhat worse.
constexpr double kRankPenalty = 0.08;

/// Stands in for a generic step, with its estimated time as its only parameter.
Step estimate_generic(const Graph& graph, const Problem& problem, Sources& /*sources*/) {
  const Region region{graph, std::vector(graph.inputs.size(), Storage::arena),
                      std::vector(graph.outputs.size(), Storage::arena)};
  const double microseconds = roofline({region, problem.target, problem.usual, problem.device});
  Step step{"estimate", kGenericFactor * microseconds, {}};
  for (int i = 0; i < std::ssize(graph.inputs); ++i) {
    step.operands.push_back({Operand::Space::input, i});
  }
  for (int i = 0; i < std::ssize(graph.outputs); ++i) {
    step.operands.push_back({Operand::Space::output, i});
  }
  return step;
}

/// However small a product is, the libraries' large tiles walk its depth. They split a long one.
double latency(const Problem& problem) {
  constexpr int64_t kLongestWalk = 1 << 15;
  const Graph& graph = problem.region.graph;
  const Node& anchor = graph[problem.region.anchors()[0]];
  const Expr depth = flop_count(graph, anchor) / (anchor.type.elements() * 2);
  return 1.5 + 0.0017 * static_cast<double>(min(depth, kLongestWalk).evaluate(problem.usual));
}

struct DryRun {
  Json call;
  double microseconds = 0;
};

/// Builds a form without generating code, which shows its call and the kernels around that.
DryRun dry_run(const Problem& problem, const Tactic& tactic, const LibraryAdvisor& advisor,
               const Json& form) {
  const Backend backend{.tactics = {&tactic, 1}, .generic = estimate_generic};
  Emitter emitter(backend, problem);
  tactic.build(problem, form, emitter);
  const Fragment fragment = std::move(emitter).finish();

  DryRun run;
  for (const Step& step : fragment.plan.variants[0].steps) {
    run.microseconds += kLaunchMicroseconds;
    if (step.kind == advisor.kind) {
      run.call = step.parameters;
    } else {
      run.microseconds += step.parameters.get<double>();
    }
  }
  const bool is_aligned = advisor.is_aligned(run.call, problem.usual);
  run.microseconds += std::max(
      roofline(problem) * (is_aligned ? kAlignedFactor : kMisalignedFactor), latency(problem));
  return run;
}

}  // namespace

std::vector<Proposal> propose_forms(const Problem& problem, const Tactic& tactic,
                                    const LibraryAdvisor& advisor, const std::vector<Json>& forms) {
  if (!problem.target.limits.empty()) return {};  // A library would not keep to them.
  auto* gpu = static_cast<Gpu*>(problem.device);
  const bool is_static = symbols_of(problem.region.graph).empty();
  std::vector<Proposal> proposals;
  std::set<Json> calls;
  for (Json config : forms) {
    const auto [call, microseconds] = dry_run(problem, tactic, advisor, config);
    if (!calls.insert(call).second) continue;
    const auto choices =
        gpu ? advisor.suggest(*gpu, call, problem.usual) : std::vector{LibraryChoice{}};
    for (int rank = 0; LibraryChoice choice : choices) {
      // Other sizes may need more workspace, or another algorithm.
      if (!is_static) choice.workspace = kMaxLibraryWorkspace;
      config["choice"] = choice;
      proposals.push_back({config, microseconds * (1 + kRankPenalty * rank++)});
    }
  }
  std::ranges::stable_sort(proposals, {}, &Proposal::microseconds);
  if (!gpu && !proposals.empty()) proposals.resize(1);
  return proposals;
}

bool is_library_dtype(DType dtype, const Target& target) {
  return is_float(dtype) && !is_fp8(dtype) &&
         (dtype != DType::bf16 || hardware_of(target).has.bf16);
}

bool can_ask_library(const Problem& problem) {
  return problem.device != nullptr && symbols_of(problem.region.graph).empty();
}

}  // namespace cupola::cuda
