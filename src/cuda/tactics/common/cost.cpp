#include "cuda/tactics/common/cost.h"

#include <algorithm>
#include <cmath>

#include "cuda/tactics/common/cost_weights.h"
#include "cuda/tactics/common/factors.h"
#include "ir/analysis.h"

namespace cupola::cuda {

namespace {

/// What a multiprocessor moves in a cycle, from its shared memory and from the L2 cache.
constexpr double kSharedBytesACycle = 128, kCacheBytesACycle = 40;
constexpr int kSchedulers = 4;
/// In microseconds. See Counts::long_kernel.
constexpr double kLongProducts = 1.5;

/// Those of the real GPU, whatever its limits.
const Rates& rates_of(const Target& target) { return hardware_of({target.architecture}).rates; }

double bytes_moved(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  double bytes = 0;
  for (const Values* ends : {&graph.inputs, &graph.outputs}) {
    for (Value value : *ends)
      bytes += static_cast<double>(graph[value].type.bytes().evaluate(problem.usual));
  }
  return bytes;
}

double memory_microseconds(double bytes, const Target& target) {
  return bytes / rates_of(target).bytes_a_microsecond / std::max(target.multiprocessors, 1);
}

/// How many multiprocessors can take clusters of this size, which cannot span their groups. Threes
/// leave more of each group over than fours do.
int usable_multiprocessors(const Target& target, int cluster) {
  const int all = target.multiprocessors;
  return std::max(cluster < 3 ? all : cluster % 3 == 0 ? all * 8 / 9 : all * 10 / 11, 1);
}

double over(int64_t count, int64_t each) {
  return static_cast<double>(tiles_over(count, std::max<int64_t>(each, 1)));
}

/// Bound 0 is what nothing hides. The others overlap, so the time is their smooth maximum.
double add_up(const std::vector<float>& terms, const CostWeights& weights) {
  std::array<double, kCostBounds> bounds{};
  for (size_t i = 0; i < terms.size(); ++i) bounds[kCostTerms[i]] += terms[i] * weights.of_terms[i];
  double powers = 0;
  for (size_t i = 1; i < bounds.size(); ++i)
    powers += bounds[i] * bounds[i] * bounds[i] * bounds[i];
  return bounds[0] + std::sqrt(std::sqrt(powers));
}

}  // namespace

double roofline(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  const Rates& rates = rates_of(problem.target);
  double cycles = 0;
  for (const Node& node : graph.nodes) {
    if (const Expr flops = flop_count(graph, node); flops != 0) {
      const Atom* atom = atom_for(graph, node);
      cycles += static_cast<double>(flops.evaluate(problem.usual)) /
                (atom ? rates.*atom->rate : rates.f32);
    }
  }
  return std::max(cycles / rates.megahertz / std::max(problem.target.multiprocessors, 1),
                  memory_microseconds(bytes_moved(problem), problem.target));
}

CostModel::CostModel(const Problem& problem, double share)
    : target_(problem.target),
      rates_(rates_of(target_)),
      memory_bytes_(bytes_moved(problem)),
      memory_microseconds_(memory_microseconds(memory_bytes_, target_)) {
  target_.multiprocessors = std::max(1, static_cast<int>(share * target_.multiprocessors));
}

Estimate CostModel::estimate(const Counts& c) const {
  // The busiest multiprocessor has `queued` tiles, in `waves`. All share the cache's bandwidth.
  const int cluster = c.footprint.cluster;
  const double queued = c.tiles_a_block * std::max(over(tiles_over(c.tiles, c.tiles_a_block),
                                                        usable_multiprocessors(target_, cluster)),
                                                   c.longest);
  const double waves = std::max(over(std::lround(queued), c.at_once), c.longest);
  const double mean = static_cast<double>(c.tiles) / target_.multiprocessors;

  // Microseconds at the table's rates.
  const double cycle = 1 / rates_.megahertz, fetch = cycle / kCacheBytesACycle;
  const double share = c.rate == &Rates::f32 ? 1 : rates_.mma_share;
  const double products = c.flops / (rates_.*c.rate * share) * cycle;
  const double reads = c.shared_bytes / kSharedBytesACycle * cycle;
  const double tensor = std::max(products, reads);
  const double issue = c.instructions * std::ceil(queued * c.warps / kSchedulers) * cycle;
  const double path = c.instructions * waves * cycle;
  const double cache =
      (mean * (c.input_bytes + c.weight_bytes) + std::min(mean, 1.) * c.resident_bytes) * fetch;
  // A block that fills its multiprocessor starts too late to have its weights in by the wait.
  const bool starts_late = c.footprint.shared_bytes > half_of_shared(target_);
  const double late_weights = starts_late ? (c.weight_bytes + c.resident_bytes) * fetch : 0;
  const double uncached = memory_bytes_ > kCachedBytes ? memory_microseconds_ : 0;

  // As benchmarks/cost_model.py names them: first what nothing hides, and then the bounds.
  const auto terms = std::to_array<double>({
      1,                                                 // launch
      cluster > 1 ? 1. : 0.,                             // cluster
      cluster - 1.,                                      // cluster_blocks
      cluster % 3 == 0 ? 1. : 0.,                        // odd_cluster
      c.copied_bytes > 0 ? 1. : 0.,                      // copy_launch
      memory_microseconds(2 * c.copied_bytes, target_),  // copy
      queued * products,                                 // products
      queued * reads,                                    // shared_reads
      issue,                                             // issue
      c.overlaps ? 0 : issue,                            // unhidden_issue
      path,                                              // warp_path
      cache,                                             // cache
      queued * c.input_bytes * fetch,                    // input
      late_weights,                                      // late_weights
      memory_microseconds_,                              // memory
      queued * c.warps * cycle,                          // warps
      queued * c.results * cycle,                        // results
      waves * c.results / c.warps * cycle,               // warp_results
      queued * c.partial_sums * cycle,                   // partial_sums
      waves,                                             // waves
      waves * c.steps,                                   // steps
      waves * c.barriers,                                // barriers
      waves * c.refills,                                 // refills
      waves * c.blocking_loads,                          // blocking_loads
      queued * tensor,                                   // tensor: tensor
      issue,                                             // issue: issue
      cache,                                             // cache: cache
      mean * c.results * cycle,                          // cache: results
      memory_microseconds_,                              // memory: memory
      uncached,                                          // memory: uncached
      waves * tensor,                                    // latency: tensor
      path,                                              // latency: warp_path
      waves,                                             // latency: waves
      waves * c.barriers,                                // latency: barriers
      waves * c.refills,                                 // latency: refills
  });
  static_assert(terms.size() == kCostTerms.size());
  const bool is_long = !c.long_kernel.empty() && queued * products > kLongProducts;
  const std::string_view kernel = is_long ? c.long_kernel : c.kernel;
  const auto* weights = std::ranges::find(kCostWeights, kernel, &CostWeights::kernel);
  Estimate estimate{kernel, {terms.begin(), terms.end()}, 0};
  estimate.microseconds =
      add_up(estimate.terms, weights == kCostWeights.end() ? kCostWeights[0] : *weights);
  return estimate;
}

}  // namespace cupola::cuda
