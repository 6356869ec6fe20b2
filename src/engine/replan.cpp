#include "engine/replan.h"

#include "base/build_id.h"
#include "base/cache.h"
#include "base/check.h"
#include "engine/places.h"
#include "passes/dequantized.h"
#include "plan/foreign.h"

namespace cupola {
namespace {

std::string to_entry(const Planned& planned) {
  Json code = Json::object();
  for (const auto& [name, bytes] : planned.binaries) {
    code[name] = Json::binary({bytes.view.begin(), bytes.view.end()});
  }
  std::string entry;
  Json::to_cbor({{"plan", planned.plan}, {"code", code}}, entry);
  return entry;
}

Planned from_entry(const std::string& entry) {
  const Json json = Json::from_cbor(entry);
  Planned planned{json.at("plan"), {}};
  for (const auto& [name, code] : json.at("code").items()) {
    planned.binaries[name] = Bytes::own({code.get_binary().begin(), code.get_binary().end()});
  }
  return planned;
}

/// Later releases run a plan's cubins too. A file that names none was compiled with CUDA 13.
int64_t cuda_of(const Target& target) {
  const auto found = target.libraries.find("CUDA");
  return found == target.libraries.end() ? 13 : found->second;
}

/// The most blocks of a cooperative kernel that cannot do without each other.
int64_t largest_team(const Plan& plan) {
  int64_t most = 0;
  for (const Variant& variant : plan.variants) {
    for (const Step& step : variant.steps) {
      if (!step.parameters.contains("cooperative")) continue;
      most = std::max<int64_t>(most, step.parameters.at("persistent").at("unit"));
    }
  }
  return most;
}

}  // namespace

std::optional<std::string> mismatch(const Plan& plan, const Target& here) {
  const Target& built = plan.target;
  if (built.architecture != here.architecture) {
    return fmt::format("it was built for {}, and this is {}", built.architecture,
                       here.architecture);
  }
  if (built.limits != here.limits) return "it was built under other CUPOLA_LIMITS";
  if (built.shared_bytes > here.shared_bytes) return "this GPU has less shared memory";
  if (largest_team(plan) > here.multiprocessors) return "this GPU has fewer multiprocessors";
  if (cuda_of(built) > cuda_of(here)) {
    return fmt::format("its kernels are for CUDA {}, and this is CUDA {}", cuda_of(built),
                       cuda_of(here));
  }
  for (const auto& [library, version] : built.libraries) {
    if (library == "CUDA") continue;
    const auto found = here.libraries.find(library);
    if (found == here.libraries.end() || found->second != version) {
      return fmt::format("it was tuned with {} {}, and this is another version", library, version);
    }
  }
  return std::nullopt;
}

std::optional<std::string> plan_again(Contents& contents, Device& device,
                                      const Progress& progress) {
  const Graph graph = contents.read_graph();
  PlanOptions options = options_for(device.name());
  options.usual = contents.plan.usual;
  options.level = contents.level;
  options.progress = progress;
  options.supplied = foreign_code(graph, contents.binaries);

  // No plan depends on the values of weights, so a refitted engine finds this entry too.
  const Cache cache("engines");
  const std::string key =
      Json{kBuildId, options.target, options.level, options.usual, contents.graph}.dump();
  const std::optional<std::string> entry = cache.find(key);
  Planned planned = entry ? from_entry(*entry) : make_plan(graph, contents.weights, options);
  if (!entry) cache.store(key, to_entry(planned));

  planned.plan.input_names = std::move(contents.plan.input_names);
  contents.plan = std::move(planned.plan);
  contents.binaries = std::move(planned.binaries);
  if (options.backend.has_fp8(options.target) || !multiplies_fp8(graph)) return std::nullopt;
  return "This GPU has no FP8, so the same values are multiplied in 16 bits";
}

}  // namespace cupola
