#pragma once

// Convolutions with no stride in two or three dimensions, on Hopper's TMA and wgmma.
//
// A block stays on its multiprocessor. For each step of the channels, one producer brings a tile's
// pixels with their halo, once, from whichever part of a concatenation has those channels. Each tap
// is then a descriptor that starts further on. Another producer brings the weights, in bursts of
// kBurst taps. With kResident they all stay, and a block keeps to one slice of them. Otherwise the
// two blocks of a cluster may take turns to fetch them for both.
//
// A narrow wgmma waits for shared memory, as it reads all of its rows for few columns. With
// kHoldsRows those pass through registers, where they serve every layer that has a tap on them.

#include "gemm/halo_store.cuh"
#include "mma/pipeline.cuh"

namespace halo {

/// Some of the input's channels. The map's axes are (channel, x, y, z, image).
template <int kChannels>
struct Part {
  const TensorMap& map;
};

template <class Config, class Epilogue>
class Block {
  using Shared = typename Config::Shared;
  using Grid = Tiles<Config>;
  using Results = Store<Config, Epilogue>;
  using Sums = typename Results::Sums;
  static constexpr Axis kZ = Config::kZ, kY = Config::kY, kX = Config::kX;
  static constexpr bool kIsVolume = Config::kIsVolume, kPingPong = Config::kPingPong;
  static constexpr bool kResident = Config::kResident;
  static constexpr int kCluster = Config::kCluster, kLayers = Config::kLayers;
  static constexpr int kColumns = Config::kColumns,
                       kTilesAtOnce = kPingPong ? Config::kWarpgroups : 1;

  static constexpr int kSteps = Config::kSteps, kStepBytes = Config::kStepBytes;
  static constexpr int kRowChunks = kStepBytes / kChunkBytes;
  /// The weights of a step go by the other axes' taps, and then backwards by those of the first.
  static constexpr Axis kFirst = kIsVolume ? kZ : kY;
  static constexpr int kTaps = kZ.taps * kY.taps * kX.taps;
  static constexpr int kBurst = Config::kBurst, kBursts = kTaps / kBurst;

  // In rows of a patch, which has one for each pixel.
  static constexpr int kLine = kX.reach(Grid::kSize.x), kPlane = kY.reach(Grid::kSize.y) * kLine;
  static constexpr int kPatch = kZ.reach(Grid::kSize.z) * kPlane;
  static constexpr int kLayerPitch = kIsVolume ? kPlane : kLine;
  static constexpr int kLinePitch = kIsVolume ? kLine : kLayers * kLine;
  static constexpr int kStackPitch = kIsVolume ? kLayers * kPlane : 8 * kLinePitch;
  using Rows = FragmentA[kFirst.reach(kLayers)];

 public:
  CUPOLA_DEVICE Block(Worker worker, const Sizes& sizes, const Output<Config, Epilogue>& output)
      : shared_(dynamic_shared<Shared>()),
        worker_(worker),
        tiles_(worker, sizes),
        output_(output) {}

  /// `filter` has a row of kStepBytes for each slice, step, tap and column.
  template <int... kChannels>
  CUPOLA_DEVICE void run(Trigger trigger, const TensorMap& filter, Part<kChannels>... parts) {
    const auto init = [&] {
      constexpr int kReaders = Pipeline<Config>::kWarps / kTilesAtOnce;
      shared_.patch_ring.init(1, kReaders);
      shared_.filter_ring.init(1, kResident ? 0 : kReaders);
    };
    pipeline_.open(init, filter, parts.map...);
    if constexpr (kCluster > 1) arrive_in_cluster(), wait_for_cluster();
    pipeline_.run([&] { multiply(trigger); }, [&] { fetch_patches(parts...); },
                  [&] { fetch_filter(filter); });
  }

 private:
  template <int... kChannels>
  CUPOLA_DEVICE void fetch_patches(Part<kChannels>... parts) {
    constexpr int kStepChannels = kStepBytes / sizeof(typename Config::Element);
    auto producer = pipeline_.template producer<Source::activations>(shared_.patch_ring);
#pragma unroll 1
    for (u32 round = 0; tiles_.has(round); ++round) {
      const Tile tile = tiles_.at(round);
      const int x = kX.first_read(tile.corner.x, tile.phase.x);
      const int y = kY.first_read(tile.corner.y, tile.phase.y);
      const int z = kZ.first_read(tile.corner.z, tile.phase.z);
      const auto fetch = [&](const TensorMap& map, int channels) {
#pragma unroll 1
        for (int channel = 0; channel < channels; channel += kStepChannels) {
          producer.fill(kPatch * kStepBytes, [&](u32 stage, const Barrier& landed) {
            map.copy<false>(shared_address(&shared_.patches[stage]), {channel, x, y, z, tile.image},
                            landed);
          });
        }
      };
      (fetch(parts.map, kChannels), ...);
    }
  }

  CUPOLA_DEVICE void fetch_filter(const TensorMap& filter) {
    // In a cluster it waits for the other block at the end, and so for the previous kernel.
    constexpr Source kSource = kCluster > 1 ? Source::activations : Source::weights;
    auto producer = pipeline_.template producer<kSource>(shared_.filter_ring);
#pragma unroll 1
    for (u32 round = 0; kResident ? round == 0 : tiles_.has(round); ++round) {
      const int first = tiles_.at(round).slice * kSteps * kTaps;
#pragma unroll 1
      for (int burst = 0; burst < kSteps * kBursts; ++burst) {
        producer.fill(sizeof(Shared::filter[0]), [&](u32 stage, const Barrier& landed) {
          if (producer.index() % kCluster != tiles_.rank()) return;
#pragma unroll 1
          for (int tap = 0; tap < kBurst; ++tap) {
            const int at[] = {0, 0, first + burst * kBurst + tap, 0, 0};
            const SharedAddress to = shared_address(shared_.filter[stage][tap]);
            kCluster > 1 ? filter.copy_to_pair(to, at, landed) : filter.copy<false>(to, at, landed);
          }
        });
      }
    }
    if constexpr (kCluster > 1) producer.finish();
  }

  CUPOLA_DEVICE void multiply(Trigger trigger) {
    const u32 stack = kPingPong ? 0 : pipeline_.warpgroup();
    Choose<(Config::kGroup > 0), RunningMoments<Config>, NoMoments> moments(worker_,
                                                                            output_.moments);
    wait_for_previous_kernel();
    trigger.reach(Trigger::kAfterWait);
#pragma unroll 1
    for (u32 round = kPingPong ? pipeline_.warpgroup() : 0;; round += kTilesAtOnce) {
      const Tile tile = tiles_.at(round);
      moments.move_to(tiles_.has(round) ? op::min(tile.image, tiles_.images()) : tiles_.images());
      if (!tiles_.has(round)) break;
      Results results(output_, tiles_, tile, stack);
      Sums sums = {};
      if (round > 0) pipeline_.wait_for_turn();
      const u32 first = round * kSteps;
#pragma unroll 1
      for (u32 step = 0; step < kSteps; ++step) multiply_step(sums, stack, first, step);
      tiles_.has(round + 1) ? pipeline_.pass_turn() : trigger.reach(Trigger::kAfterLoad);
      wait_for_wgmmas<0>(sums);
      release_before(first + kSteps, 0);
      results.finish(sums, moments);
    }
    trigger.reach(Trigger::kAfterMath);
  }

  /// Releases what the burst before this one was the last to read.
  CUPOLA_DEVICE void release_before(u32 patch, u32 burst) {
    if constexpr (!kResident) shared_.filter_ring.release(patch * kBursts + burst - 1);
    if (burst == 0) shared_.patch_ring.release(patch - 1);
  }

  /// `first` is the index of the tile's first patch. The last burst is still running at the end.
  CUPOLA_DEVICE void multiply_step(Sums& sums, u32 stack, u32 first, u32 step) {
    const u32 patch = first + step;
    const SharedAddress left =
        shared_address(&shared_.patches[patch % shared_.patch_ring.kStages]) +
        stack * kStackPitch * kStepBytes;
    shared_.patch_ring.wait(patch);
    Rows rows[2];
    if constexpr (Config::kHoldsRows) load_rows(rows[0], left, 0, 0);
#pragma unroll 1
    for (u32 burst = 0; burst < kBursts; ++burst) {
      const u32 index = (kResident ? step : patch) * kBursts + burst;
      const u64 right = describe_matrix<kStepBytes>(
          shared_address(shared_.filter[kResident ? index : index % shared_.filter_ring.kStages]));
      if (!kResident || first < kTilesAtOnce * kSteps) shared_.filter_ring.wait(index);
      if constexpr (Config::kHoldsRows) {
        multiply_held(sums, rows, left, right, burst * kBurst);
      } else {
        multiply_burst(sums, left, right, burst * kBurst);
      }
      if (burst > 0 || step > 0) release_before(patch, burst);
    }
  }

  /// Where in a patch the first layer reads for a tap, leaving the first axis aside.
  static __device__ constexpr u32 start_of(u32 tap) {
    tap /= kFirst.taps;
    return tap / kX.taps * kY.dilation * kLine + tap % kX.taps * kX.dilation;
  }

  /// How many layers further on a tap reads.
  static __device__ constexpr u32 shift_of(u32 tap) {
    return (kFirst.taps - 1 - tap % kFirst.taps) * kFirst.dilation;
  }

  static CUPOLA_DEVICE void multiply_layer(Sums& sums, int layer, auto left, u64 right, int tap,
                                           int chunk) {
    Config::wgmma(sums + layer * kColumns / kMmaColumns, left,
                  right + tap * kColumns * kRowChunks + chunk);
  }

  /// The taps from `first` on. All that was started before them has ended when it returns.
  static CUPOLA_DEVICE void multiply_burst(Sums& sums, SharedAddress patch, u64 right, u32 first) {
    const u64 left = describe_matrix<kStepBytes, kLinePitch * kStepBytes>(patch);
    start_wgmmas(sums, [&] {
      CUPOLA_UNROLL for (int tap = 0; tap < kBurst; ++tap) {
        CUPOLA_UNROLL for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
          CUPOLA_UNROLL for (int layer = 0; layer < kLayers; ++layer) {
            const u32 row = start_of(first + tap) + (layer + shift_of(first + tap)) * kLayerPitch;
            multiply_layer(sums, layer, left + row * kRowChunks + chunk, right, tap, chunk);
          }
        }
      }
    });
    wait_for_wgmmas<1>(sums);
  }

  /// The same through registers. A turn takes the first axis's taps on two chunks, whose rows the
  /// turn before it has loaded. A burst has an even number of turns.
  static CUPOLA_DEVICE void multiply_held(Sums& sums, Rows (&rows)[2], SharedAddress patch,
                                          u64 right, u32 first) {
    constexpr int kPairs = kRowChunks / 2;
    CUPOLA_UNROLL for (int turn = 0; turn < kBurst / kFirst.taps * kPairs; ++turn) {
      const int first_tap = turn / kPairs * kFirst.taps, next = turn + 1;
      const auto start_taps = [&](int begin, int end) {
        start_wgmmas(sums, [&] {
          CUPOLA_UNROLL for (int tap = first_tap + begin; tap < first_tap + end; ++tap) {
            CUPOLA_UNROLL for (int layer = 0; layer < kLayers; ++layer) {
              multiply_layer(sums, layer, rows[turn % 2][layer + shift_of(tap)], right, tap,
                             turn % kPairs * 2);
            }
          }
        });
      };
      pin(rows[turn % 2]);
      start_taps(0, 1);
      wait_for_wgmmas<1>(sums);  // Which frees the other rows.
      load_rows(rows[next % 2], patch, (first + next / kPairs * kFirst.taps) % kTaps,
                next % kPairs * 2);
      start_taps(1, kFirst.taps);
    }
  }

  /// A warp's two lines of each layer that the first axis's taps read, from `tap` on.
  static CUPOLA_DEVICE void load_rows(Rows& rows, SharedAddress patch, u32 tap, int chunk) {
    const u32 line = threadIdx.x / 32 % 4 * 2 + threadIdx.x / 8 % 2;
    const u32 row = start_of(tap) + line * kLinePitch + threadIdx.x % 8;
    CUPOLA_UNROLL for (int layer = 0; layer < kFirst.reach(kLayers); ++layer) {
      const SharedAddress start =
          patch + (row + layer * kLayerPitch) * kStepBytes + threadIdx.x / 16 % 2 * kChunkBytes;
      const SharedAddress swizzled = start ^ (start / 8 & (kStepBytes - kChunkBytes));
      rows[layer] = as_a(load_matrices(swizzled ^ chunk * kChunkBytes));
    }
  }

  Shared& shared_;
  const Worker worker_;
  const Grid tiles_;
  const Output<Config, Epilogue>& output_;
  const Pipeline<Config> pipeline_;
};

}  // namespace halo
