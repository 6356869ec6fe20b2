#pragma once

// Two small layers on one row, and the sum over pixels that makes the row, if there is one: the
// gate of a squeeze-and-excite block as one kernel.
//
// A cluster takes a row, and each of its blocks a slice of the input's and of the result's
// channels, with their weights. Only partial sums of the few hidden values pass between them.

#include "core/barrier.cuh"
#include "core/lanes.cuh"
#include "core/pdl.cuh"
#include "mma/accumulators.cuh"
#include "mma/epilogue.cuh"

namespace excite {

__device__ constexpr int lanes_for(int n) { return n > 16 ? 32 : power_of_two_from(n); }

/// Weights in shared memory, which multiply a vector. A team of lanes takes four rows.
template <class T, int kRows, int kDepth, int kThreads>
struct Matrix {
  static constexpr int kChunk = kChunkElements<T>, kChunks = kDepth / kChunk;
  static constexpr int kRoom = power_of_two_from(4 * kThreads / kRows + 1) / 2;
  static constexpr int kTeam = lanes_for(kRoom < kChunks ? kRoom : kChunks);
  static_assert(kRows % 4 == 0 && kRows <= 4 * kThreads && kDepth % kChunk == 0);

  const T (&at)[kRows][kDepth];

  static CUPOLA_DEVICE u32 first_row() { return threadIdx.x / kTeam * 4; }
  static CUPOLA_DEVICE u32 member() { return threadIdx.x % kTeam; }

  /// Every member gets the team's four sums, which mean nothing past the last row.
  CUPOLA_DEVICE Run<f32, 4> multiply(const f32* vector) const {
    const u32 first = op::min<u32>(first_row(), kRows - 4);
    Run<f32, 4> sums = {};
#pragma unroll 4
    for (u32 chunk = member(); chunk < kChunks; chunk += kTeam) {
      const auto x = load_run<kChunk>(vector + chunk * kChunk);
      CUPOLA_UNROLL for (int row = 0; row < 4; ++row) {
        const auto weights = load_run<kChunk>(&at[first + row][chunk * kChunk]);
        CUPOLA_UNROLL for (int i = 0; i < kChunk; ++i) sums.at[row] =
            fmaf(widen(weights.at[i]), x.at[i], sums.at[row]);
      }
    }
    CUPOLA_UNROLL for (f32& sum : sums.at) sum = sum_of_lanes<kTeam>(sum);
    return sums;
  }
};

/// Leaves each warp's sums over its share of the pixels, for the slice of channels from `first` on.
template <class Config, class Input>
CUPOLA_DEVICE void sum_pixels(const Input& input, typename Config::Index row,
                              typename Config::Index pixels, int first,
                              f32 (*by_warp)[Config::kSliceChannels]) {
  using Index = typename Config::Index;
  constexpr int kChunk = kChunkElements<typename Config::Element>, kAtOnce = 4;
  constexpr int kChunks = Config::kSliceChannels / kChunk, kLanes = lanes_for(kChunks);
  constexpr int kStride = Config::kThreads / kLanes;
  for (u32 chunk = threadIdx.x % kLanes; chunk < (kChunks + kLanes - 1) / kLanes * kLanes;
       chunk += kLanes) {
    const int own = op::min<int>(first / kChunk + chunk, Config::kChannels / kChunk - 1);
    f32 sums[kChunk] = {};
    for (Index pixel = threadIdx.x / kLanes; pixel < pixels; pixel += kAtOnce * kStride) {
      f32 values[kAtOnce][kChunk];
      CUPOLA_UNROLL for (int i = 0; i < kAtOnce; ++i)
          input.compute(row, op::min<Index>(pixel + i * kStride, pixels - 1), own, values[i]);
      CUPOLA_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        CUPOLA_UNROLL for (int j = 0; j < kChunk; ++j) sums[j] +=
            pixel + i * kStride < pixels ? values[i][j] : 0;
      }
    }
    CUPOLA_UNROLL for (int lanes = kLanes; lanes < 32; lanes *= 2) {
      CUPOLA_UNROLL for (f32& sum : sums) sum += __shfl_xor_sync(~0u, sum, lanes);
    }
    if (threadIdx.x % 32 < kLanes && chunk < kChunks) {
      store_run(&by_warp[threadIdx.x / 32][chunk * kChunk], sums);
    }
  }
}

/// A thread's pair of a vector's values, which an activation makes of their partial sums. Those
/// from kReal on are padding.
template <int kLength, int kReal, class Activation>
struct Pair {
  Activation activation;
  int first;

  CUPOLA_DEVICE Pair(const Activation& given, int start)
      : activation(given), first(start + 2 * threadIdx.x) {
    activation.prefetch(0, 0, op::min(first, kReal - 2) / 2);
  }

  template <int kParts>
  CUPOLA_DEVICE void finish(const f32 (&parts)[kParts][kLength], f32* vector) {
    if (2 * threadIdx.x >= kLength) return;
    f32 sums[2] = {activation.start(0), activation.start(1)};
    CUPOLA_UNROLL for (const auto& part : parts) {
      const auto [more] = load_run<2>(part + 2 * threadIdx.x);
      sums[0] += more[0], sums[1] += more[1];
    }
    activate(activation, sums);
    CUPOLA_UNROLL for (f32& sum : sums) sum = first < kReal ? sum : 0;
    store_run(vector + 2 * threadIdx.x, sums);
  }
};

/// Both layers' weights are packed slice by slice. Squeeze and Hidden are activations.
template <class Config, class Input, class Squeeze, class Hidden, class Epilogue>
CUPOLA_DEVICE void run(u32 tile, typename Config::Index pixels, const Input& input,
                       const Squeeze& squeeze, const u8* first_weights, const Hidden& hidden,
                       const u8* second_weights, Epilogue epilogue, Trigger trigger) {
  using T = typename Config::Element;
  constexpr int kThreads = Config::kThreads, kSplit = Config::kSplit,
                kHidden = Config::kPaddedHidden;
  constexpr int kChannels = Config::kSliceChannels, kColumns = Config::kSliceColumns;
  static_assert(Epilogue::kWidth == 4 && kChannels <= 2 * kThreads && kHidden <= 2 * kThreads);
  using First = Matrix<T, kHidden, kChannels, kThreads>;
  using Second = Matrix<T, kColumns, kHidden, kThreads>;
  auto& shared = dynamic_shared<typename Config::Shared>();
  const int rank = tile % kSplit, column = rank * kColumns + Second::first_row();
  const typename Config::Index row = tile / kSplit;
  const int run = op::min(column, Config::kResultColumns - 4) / 4;

  // This part overlaps the previous kernel.
  if constexpr (kSplit > 1) {
    if (threadIdx.x == 0) {
      shared.filled.init(1);
      shared.filled.arrive_expecting(sizeof(shared.by_block));
      Barrier::publish();
    }
    __syncwarp();
    arrive_in_cluster();
  }
  copy_array<kThreads>(shared.first, first_weights + rank * sizeof(shared.first));
  copy_array<kThreads>(shared.second, second_weights + rank * sizeof(shared.second));
  commit_copies();
  Pair<kChannels, Config::kChannels, Squeeze> squeezed(squeeze, rank * kChannels);
  Pair<kHidden, Config::kHidden, Hidden> activated(hidden, 0);
  epilogue.prefetch(0, row, run);
  if constexpr (kSplit > 1) wait_for_cluster();
  wait_for_previous_kernel();
  trigger.reach(Trigger::kAfterWait);

  sum_pixels<Config>(input, row, pixels, rank * kChannels, shared.by_warp);
  epilogue.load(0, row, run);
  wait_for_copies();
  __syncthreads();
  trigger.reach(Trigger::kAfterLoad);
  squeezed.finish(shared.by_warp, shared.squeezed);
  __syncthreads();

  const Run<f32, 4> partial = First{shared.first}.multiply(shared.squeezed);
  for (u32 to = First::member(); to < kSplit && First::first_row() < kHidden; to += First::kTeam) {
    f32* const place = &shared.by_block[rank][First::first_row()];
    if constexpr (kSplit == 1) {
      store_run(place, partial.at);
    } else {
      Remote::in_block(to, place, shared.filled).send(0, partial);
    }
  }
  if constexpr (kSplit == 1) {
    __syncthreads();
  } else {
    shared.filled.wait();
  }
  activated.finish(shared.by_block, shared.hidden);
  __syncthreads();

  const Run<f32, 4> sums = Second{shared.second}.multiply(shared.hidden);
  trigger.reach(Trigger::kAfterMath);
  if (Second::member() == 0 && Second::first_row() < kColumns && column < Config::kResultColumns) {
    epilogue.finish(0, row, run, sums.at);
  }
}

}  // namespace excite
