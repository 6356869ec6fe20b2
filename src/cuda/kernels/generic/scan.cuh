#pragma once

// Running sums and the like, along the middle axis of [outer, length, inner].

#include "core/pdl.cuh"
#include "core/scalar.cuh"
#include "generic/reduce.cuh"

template <class C, class Sum = Wide<typename C::Element>>
using Combine = Sum (*)(Sum, Sum);

/// A team walks along each line. At a step, the members that share a warp take one stretch of it:
/// C::kRuns runs each, of C::kWidth adjacent elements. The order is fixed, so the bits are too.
/// `from` is a printed functor on [outer, inner, length].
///
/// Unless C::kPart is 0, each part of that length is a line of its own, and starts from the running
/// total of the part before it. The last go first, as summing them has left them in the cache.
template <class C, Combine<C> combine, class Operand, class Sum>
CUPOLA_DEVICE void scan(const Operand& from, typename C::Element* to,
                        const Wide<typename C::Element>* running, i64 lines, i64 length, i64 inner,
                        Sum identity) {
  using Team = typename C::Team;
  constexpr int kRuns = C::kRuns, kWidth = C::kWidth, kPart = C::kPart;
  constexpr int kRoom = Team::kStride < 32 ? 32 / Team::kStride : 1;
  constexpr int kLanes = Team::kSize < kRoom ? Team::kSize : kRoom,
                kStretches = Team::kSize / kLanes;
  __shared__ Sum totals[2][kStretches][Team::kThreads / Team::kSize];
  const int lane = Team::member() % kLanes, stretch = Team::member() / kLanes;
  const int own_lane = threadIdx.x % 32;
  const auto of_lane = [&](Sum x, int other) {
    return Sum(__shfl_sync(~0u, +x, own_lane + (other - lane) * Team::kStride));
  };
  const i64 block = kPart > 0 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const i64 given = block * (Team::kThreads / Team::kSize) + Team::slot();
  const i64 line = min(given, lines - 1);
  const i64 parts = kPart > 0 ? (length + kPart - 1) / max(kPart, 1) : 1;
  const i64 outer = line / inner / parts, skipped = line / inner % parts * kPart;
  const i64 start = (outer * length + skipped) * inner + line % inner;
  // Spare threads have an empty line, so that all reach every barrier.
  const i64 longest = kPart > 0 ? kPart : length;
  const i64 end = given < lines ? min(longest, length - skipped) : 0;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Sum carry = skipped > 0 ? running[line - inner] : identity;
  for (i64 step = 0, turn = 0; step < longest; step += Team::kSize * kRuns * kWidth, turn ^= 1) {
    const auto first_of = [&](int run) {
      return step + ((stretch * kRuns + run) * kLanes + lane) * kWidth;
    };
    // Past the end the last run is repeated, and goes only into results that are not stored.
    Sum own[kRuns][kWidth];
    CUPOLA_UNROLL for (int run = 0; run < kRuns; ++run) {
      const i64 first = min(skipped + first_of(run), length - kWidth);
      from.compute(outer, line % inner, u64(first) / kWidth, own[run]);
    }

    Sum before[kRuns], total = identity;
    CUPOLA_UNROLL for (int run = 0; run < kRuns; ++run) {
      CUPOLA_UNROLL for (int i = 1; i < kWidth; ++i) {
        own[run][i] = combine(own[run][i - 1], own[run][i]);
      }
      Sum through = own[run][kWidth - 1];
      CUPOLA_UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
        const Sum earlier = of_lane(through, lane - distance);
        if (lane >= distance) through = combine(earlier, through);
      }
      before[run] = total;
      if constexpr (kLanes > 1) {
        const Sum earlier = of_lane(through, lane - 1);
        if (lane > 0) before[run] = combine(total, earlier);
        through = of_lane(through, kLanes - 1);
      }
      total = combine(total, through);
    }

    Sum before_stretch = carry;
    if constexpr (kStretches > 1) {
      if (lane == 0) totals[turn][stretch][Team::slot()] = total;
      __syncthreads();
      total = identity;
      CUPOLA_UNROLL for (int other = 0; other < kStretches; ++other) {
        if (other == stretch) before_stretch = combine(carry, total);
        total = combine(total, totals[turn][other][Team::slot()]);
      }
    }
    carry = combine(carry, total);

    CUPOLA_UNROLL for (int run = 0; run < kRuns; ++run) {
      const Sum earlier = combine(before_stretch, before[run]);
      CUPOLA_UNROLL for (Sum& x : own[run]) x = combine(earlier, x);
      if (first_of(run) < end) store_run(to + start + first_of(run) * inner, own[run]);
    }
  }
}
