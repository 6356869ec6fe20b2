#pragma once

// Where several blocks share a row's keys, each leaves the attention over its own, with the peak
// and the total of its softmax. A second kernel weighs those against each other in a fixed order.

#include "attention/common.cuh"
#include "core/pdl.cuh"
#include "core/scalar.cuh"

namespace attention {

/// To the first kernel this is an epilogue. A `line` counts the rows of the result as
/// [batch, token, head].
template <class Config>
struct Partials {
  using Real = Choose<is_same<typename Config::Element, f64>, f64, f32>;
  using Index = typename Config::Index;
  static constexpr int kWidth = 4;
  /// A part is a row of the result in whole runs, and then a run for the peak and the total.
  static constexpr int kSoftmax = (Config::kWidth + kWidth - 1) / kWidth * kWidth;

  Real* data;
  Index split;
  Index first_line = 0;  ///< Of those that `data` has.

  CUPOLA_DEVICE Real* part(Index line, int rank) const {
    return data + (i64{line - first_line} * split + rank) * (kSoftmax + kWidth);
  }

  CUPOLA_DEVICE void prefetch(Index, int, int) const {}
  CUPOLA_DEVICE void load(Index, int, int) const {}
  CUPOLA_DEVICE void finish(Index line, int rank, int run, const Real (&sums)[kWidth]) const {
    store_run(part(line, rank) + run * kWidth, sums);
  }

  /// One thread of those that have the row must call this.
  template <class AnySoftmax>
  CUPOLA_DEVICE void keep(const Work<Config>& work, int row, const AnySoftmax& softmax) const {
    if (row >= work.rows || work.first_column > 0) return;
    const auto [line, rank] = work.place(row);
    store_run<2>(part(line, rank) + kSoftmax, {softmax.peak, softmax.total});
  }
};

/// An epilogue that only stores. Printed ones take no float64 sums.
template <class Config>
struct Dense {
  using T = typename Config::Element;
  static constexpr int kWidth = 1;

  T* data;
  i64 heads;

  CUPOLA_DEVICE void prefetch(i64, i64, int) const {}
  CUPOLA_DEVICE void load(i64, i64, int) const {}
  CUPOLA_DEVICE void finish(i64 token, i64 head, int column, const Wide<T>* sum) const {
    data[(token * heads + head) * Config::kWidth + column] = narrow<T>(*sum);
  }
};

/// A run of a line of the result, whose parts kLanes adjacent lanes share. Config has Element,
/// Index, kWidth, kSplit, kLateScale and kHeadsOutside.
template <class Config, int kLanes>
struct Merger {
  using Index = typename Config::Index;
  using Real = typename Partials<Config>::Real;

  Index line;
  int run;
  Index queries, heads;

  CUPOLA_DEVICE void prefetch(auto& epilogue) const { epilogue.prefetch(outer(), inner(), run); }

  /// Whole warps must call this.
  template <class Epilogue>
  CUPOLA_DEVICE void merge(const Partials<Config>& partials, bool is_safe, Epilogue& epilogue,
                           bool stores) const {
    constexpr int kEach = (Config::kSplit + kLanes - 1) / kLanes, kRun = Epilogue::kWidth;
    const int lane = threadIdx.x % kLanes;
    epilogue.load(outer(), inner(), run);

    Run<Real, kRun> results[kEach] = {};
    Run<Real, 2> softmaxes[kEach];
    Real largest = minus_infinity();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      softmaxes[i] = {minus_infinity(), 0};
      if (const int rank = i * kLanes + lane; rank < partials.split) {
        results[i] = load_run<kRun>(partials.part(line, rank) + run * kRun);
        softmaxes[i] = load_run<2>(partials.part(line, rank) + partials.kSoftmax);
      }
      largest = fmax(largest, softmaxes[i].at[0]);
    }

    Softmax<Real, kLanes, Math> whole;
    whole.raise_peak(largest);
    Real sums[kRun] = {};
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const Real weight = whole.relative(softmaxes[i].at[0]) * softmaxes[i].at[1];
      whole.total += weight;
#pragma unroll
      for (int j = 0; j < kRun; ++j) sums[j] += weight * results[i].at[j];
    }
    whole.sum_lanes();
#pragma unroll
    for (Real& sum : sums) sum = sum_of_lanes<kLanes>(sum) * whole.normaliser(is_safe);
    if (lane == 0 && stores) epilogue.finish(outer(), inner(), run, sums);
  }

 private:
  struct Math {
    static CUPOLA_DEVICE Real exponential(Real x) { return exp(x * Real(Config::kLateScale)); }
    static CUPOLA_DEVICE Real reciprocal(Real x) { return 1 / x; }
  };

  // Where the line lies, as an epilogue counts.
  CUPOLA_DEVICE Index outer() const {
    const Index token = line / heads;
    return Config::kHeadsOutside ? token / queries * heads + line % heads : token;
  }
  CUPOLA_DEVICE Index inner() const {
    return Config::kHeadsOutside ? line / heads % queries : line % heads;
  }
};

/// The second kernel. Config also has kLanes, kThreads and kAhead.
template <class Config, class Epilogue>
CUPOLA_DEVICE void merge(u32 block, Partials<Config> partials, typename Config::Index batches,
                         typename Config::Index queries, typename Config::Index heads, bool is_safe,
                         Epilogue epilogue) {
  using Index = typename Config::Index;
  constexpr int kLanes = Config::kLanes, kRuns = Config::kWidth / Epilogue::kWidth;
  if (Config::kAhead > 0) let_next_kernel_start();
  // A thread past the end takes the last line, as all must shuffle.
  const Index number = Index(block) * (Config::kThreads / kLanes) + threadIdx.x / kLanes;
  const Index lines = batches * queries * heads;
  const Merger<Config, kLanes> merger{min(number / kRuns, lines - 1), int(number % kRuns), queries,
                                      heads};
  merger.prefetch(epilogue);
  wait_for_previous_kernel();
  if (Config::kAhead == 0) let_next_kernel_start();
  merger.merge(partials, is_safe, epilogue, number / kRuns < lines);
}

}  // namespace attention
