#include "cuda/tactics/product_tiling.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace cupola::cuda {
namespace {

constexpr int kStepBytes = 128, kMostStages = 16;
constexpr int kReservedSharedBytes = 1024;  // The driver's, in each block.
constexpr double kCyclesPerMicrosecond = 1750;

int64_t tiles(int64_t size, int64_t tile) { return (size + tile - 1) / tile; }

/// The ways to divide a tile among crews.
std::vector<ProductTiling> shapes(bool has_warpgroups) {
  std::vector<ProductTiling> all;
  for (int columns : {16, 32, 64}) {
    all.push_back({16, columns, false, 1, 1, 4});
    all.push_back({32, columns, false, 2, 1, 2});
  }
  all.push_back({32, 128, false, 1, 4, 1});
  if (has_warpgroups) {
    for (int columns : {16, 32, 48, 64, 96, 128}) {
      all.push_back({64, columns, true, 1, 1, 1});
      all.push_back(columns % 32 == 0 ? ProductTiling{64, columns, true, 1, 2, 1}
                                      : ProductTiling{64, columns, true, 1, 1, 2});
    }
    for (int columns : {16, 32, 48, 64, 96, 128, 192, 256})
      all.push_back({128, columns, true, 2, 1, 1});
    return all;
  }
  for (int columns : {16, 32, 48}) all.push_back({64, columns, false, 2, 1, 4});
  for (int columns : {16, 32, 48}) all.push_back({64, columns, false, 4, 1, 1});
  for (int columns : {64, 96}) all.push_back({64, columns, false, 2, 2, 2});
  for (int columns : {64, 96, 128}) all.push_back({64, columns, false, 2, 2, 1});
  for (int columns : {32, 64, 96, 128}) all.push_back({128, columns, false, 4, 2, 1});
  all.push_back({128, 256, false, 2, 4, 1});
  return all;
}

/// Estimates in cycles. A small product is bound by latency and by how fast one multiprocessor can
/// pull data out of the L2 cache; a large one by that or by the tensor cores.
class CostModel {
 public:
  CostModel(const ProductWork& work, const Problem& problem)
      : work_(work),
        target_(problem.target),
        batches_(work.sizes.batches.evaluate(problem.usual)),
        rows_(work.sizes.rows.evaluate(problem.usual)),
        columns_(work.sizes.columns.evaluate(problem.usual)),
        steps_(tiles(work.sizes.depth.evaluate(problem.usual) * size_of(work.dtype), kStepBytes)),
        floor_(roofline(problem)) {}

  [[nodiscard]] int64_t steps(const ProductTiling& t) const { return tiles(steps_, t.split); }

  [[nodiscard]] int64_t blocks(const ProductTiling& t) const {
    return batches_ * tiles(rows_, t.rows) * tiles(columns_, t.columns) * t.split;
  }

  [[nodiscard]] bool is_wasteful(const ProductTiling& t) const {
    const bool idle_share = (t.split - 1) * steps(t) >= steps_;
    return t.split > 1 &&
           (idle_share || t.rows < 8 * t.split || blocks(t) > int64_t{2} * target_.multiprocessors);
  }

  [[nodiscard]] double microseconds(const ProductTiling& t) const {
    const auto per_multiprocessor = static_cast<double>(tiles(blocks(t), target_.multiprocessors));
    const double resident =
        std::min<double>({std::max(per_multiprocessor, 1.), 512. / t.threads(),
                          std::floor((target_.shared_bytes + kReservedSharedBytes) /
                                     double(t.shared_bytes() + kReservedSharedBytes))});
    const double area = t.rows * t.columns;
    const double epilogue = area * t.depth_crews / (t.split > 1 ? 6 : 12);
    const double latency = 900 + (t.split > 1 ? 450 : 0) + 4 * epilogue * 32 / t.threads();
    const auto count = static_cast<double>(steps(t));
    const double busy =
        per_multiprocessor * (count * step_cycles(t, per_multiprocessor) + epilogue);
    const double stalled = per_multiprocessor / resident * (latency + count * step_latency(t));
    const double cycles = std::max(busy, stalled) + 0.35 * std::min(busy, stalled);
    return 0.8 + std::max(cycles / kCyclesPerMicrosecond, 1.1 * floor_) +
           0.05 * cycles / kCyclesPerMicrosecond + (work_.repack ? 1.2 + 0.8 * floor_ : 0);
  }

 private:
  /// What one step takes of a multiprocessor's throughput.
  [[nodiscard]] double step_cycles(const ProductTiling& t, double per_multiprocessor) const {
    const double streamed =
        1 - std::min(1., t.stages / std::max<double>(static_cast<double>(steps(t)), 1));
    const double right_share =
        work_.right_is_weight && per_multiprocessor <= 1 ? 0.3 + 0.7 * streamed : 1;
    const double left =
        static_cast<double>(std::min<int64_t>(t.rows, rows_)) * (work_.left_in_memory ? 1 : 4);
    const double right = t.columns * right_share * (work_.right_in_memory ? 1 : 4);
    const double loading = (left + right) * kStepBytes / 45;

    const double products = t.warpgroups ? 3800 : target_.capability() == 90 ? 2300 : 1000;
    const double read = (t.rows * t.column_crews + t.columns * t.row_crews) * kStepBytes / 128.;
    return std::max({loading, t.rows * t.columns * 64 / products, read + (t.rows + t.columns)});
  }

  /// What one step takes of a block's time, however idle the multiprocessor is.
  [[nodiscard]] double step_latency(const ProductTiling& t) const {
    const double copies = 8. * (t.rows + t.columns) / t.threads();
    const bool is_resident = t.stages >= steps(t) && t.ahead >= steps(t);
    return std::max(is_resident ? 0 : 700. / t.ahead, 70 + 14 * copies) +
           (work_.left_in_memory && work_.right_in_memory ? 0 : 500);
  }

  const ProductWork& work_;
  const Target& target_;
  int64_t batches_, rows_, columns_, steps_;
  double floor_;
};

/// Gives a tiling as many stages as it can use and `room` holds. False if that is too few.
bool fit_stages(ProductTiling& t, int64_t steps, bool steps_are_fixed, int room) {
  const int lag = t.warpgroups ? 1 : 0, least = lag + 2;
  const int wanted =
      static_cast<int>(std::clamp<int64_t>(steps, steps_are_fixed ? 1 : least, kMostStages));
  for (t.stages = wanted; t.stages >= std::min(wanted, least); --t.stages) {
    // A ring that never wraps round needs no stage to spare.
    const bool wraps = !steps_are_fixed || t.stages < steps;
    t.ahead = std::min(wraps ? t.stages - 1 - lag : t.stages, 6);
    if (t.shared_bytes() <= room) return true;
  }
  return false;
}

}  // namespace

int ProductTiling::threads() const {
  return (warpgroups ? 128 : 32) * row_crews * column_crews * depth_crews;
}

int ProductTiling::shared_bytes() const {
  const int ring = stages * (rows + columns) * kStepBytes;
  const int parts = depth_crews * rows * (columns | 16) * static_cast<int>(sizeof(float));
  return split == 1 ? std::max(ring, parts) : ring + parts + 16;
}

int ProductTiling::resident_blocks(const Target& target) const {
  const int sums = rows * columns * depth_crews / threads();
  const bool two_fit = 2 * shared_bytes() + kReservedSharedBytes <= target.shared_bytes;
  return two_fit && sums <= 64 ? 2 : 1;
}

std::vector<Proposal> propose_tilings(const ProductWork& work, const Problem& problem) {
  const Target& target = problem.target;
  const CostModel model(work, problem);
  const bool has_clusters = target.capability() >= 90;
  std::vector<Proposal> proposals;
  for (ProductTiling t : shapes(target.capability() == 90 && is_half(work.dtype))) {
    t.repack = work.repack;
    for (int split : {1, 2, 4, 8}) {
      t.split = split;
      if ((split > 1 && !has_clusters) || model.is_wasteful(t)) continue;
      // With half the shared memory, the next kernel can move in and fetch its weights.
      int previous = 0;
      for (int room : {(target.shared_bytes - kReservedSharedBytes) / 2, target.shared_bytes}) {
        if (!fit_stages(t, model.steps(t), work.sizes.depth.is_constant(), room) ||
            std::exchange(previous, t.stages) == t.stages) {
          continue;
        }
        proposals.push_back({t, model.microseconds(t)});
      }
    }
  }
  return proposals;
}

}  // namespace cupola::cuda
