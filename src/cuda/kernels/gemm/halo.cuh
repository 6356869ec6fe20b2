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
  /// Held rows take turns in two sets of registers, so a loop needs an even number of turns.
  static constexpr int kTurns = kBurst / kFirst.taps * kRowChunks / 2;
  static constexpr int kUnrolledBursts = Config::kHoldsRows && kTurns % 2 != 0 ? kBursts : 1;

  // In rows of a patch, which has one for each pixel.
  static constexpr int kLine = kX.reach(Grid::kSize.x), kPlane = kY.reach(Grid::kSize.y) * kLine;
  static constexpr int kPatch = kZ.reach(Grid::kSize.z) * kPlane;
  static constexpr int kLayerPitch = kIsVolume ? kPlane : kLine;
  static constexpr int kLinePitch = kIsVolume ? kLine : kLayers * kLine;
  static constexpr int kStackPitch = kIsVolume ? kLayers * kPlane : 8 * kLinePitch;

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
#pragma unroll(kUnrolledBursts)
    for (u32 burst = 0; burst < kBursts; ++burst) {
      const u32 index = (kResident ? step : patch) * kBursts + burst;
      const u64 right = describe_matrix<kStepBytes>(
          shared_address(shared_.filter[kResident ? index : index % shared_.filter_ring.kStages]));
      if (!kResident || first < kTilesAtOnce * kSteps) shared_.filter_ring.wait(index);
      multiply_burst(sums, left, right, burst * kBurst);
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

  /// The taps from `first` on. All that was started before them has ended when it returns.
  static CUPOLA_DEVICE void multiply_burst(Sums& sums, SharedAddress patch, u64 right, u32 first) {
    const auto multiply = [&](int layer, auto left, int tap, int chunk) {
      Config::wgmma(sums + layer * kColumns / kMmaColumns, left,
                    right + tap * kColumns * kRowChunks + chunk);
    };
    if constexpr (Config::kHoldsRows) {
      CUPOLA_UNROLL for (int taps = 0; taps < kBurst; taps += kFirst.taps) {
        CUPOLA_UNROLL for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
          FragmentA rows[kFirst.reach(kLayers)];
          CUPOLA_UNROLL for (int layer = 0; layer < kFirst.reach(kLayers); ++layer) rows[layer] =
              load_rows(patch, start_of(first + taps) + layer * kLayerPitch, chunk);
          pin(rows);
          start_wgmmas(sums, [&] {
            CUPOLA_UNROLL for (int tap = taps; tap < taps + kFirst.taps; ++tap) {
              CUPOLA_UNROLL for (int layer = 0; layer < kLayers; ++layer)
                  multiply(layer, rows[layer + shift_of(tap)], tap, chunk);
            }
          });
          wait_for_wgmmas<1>(sums);
        }
      }
    } else {
      const u64 left = describe_matrix<kStepBytes, kLinePitch * kStepBytes>(patch);
      start_wgmmas(sums, [&] {
        CUPOLA_UNROLL for (int tap = 0; tap < kBurst; ++tap) {
          CUPOLA_UNROLL for (int chunk = 0; chunk < kRowChunks; chunk += 2) {
            CUPOLA_UNROLL for (int layer = 0; layer < kLayers; ++layer) {
              const u32 row = start_of(first + tap) + (layer + shift_of(first + tap)) * kLayerPitch;
              multiply(layer, left + row * kRowChunks + chunk, tap, chunk);
            }
          }
        }
      });
      wait_for_wgmmas<1>(sums);
    }
  }

  /// A warp's two lines of the layer that starts at `row`.
  static CUPOLA_DEVICE FragmentA load_rows(SharedAddress patch, u32 row, int chunk) {
    const u32 line = threadIdx.x / 32 % 4 * 2 + threadIdx.x / 8 % 2;
    const u32 own =
        (line * kLinePitch + threadIdx.x % 8) * kStepBytes + threadIdx.x / 16 % 2 * kChunkBytes;
    const SharedAddress start = patch + own + row * kStepBytes;
    const SharedAddress swizzled = start ^ (start / 8 & (kStepBytes - kChunkBytes));
    return as_a(load_matrices(swizzled ^ chunk * kChunkBytes));
  }

  Shared& shared_;
  const Worker worker_;
  const Grid tiles_;
  const Output<Config, Epilogue>& output_;
  const Pipeline<Config> pipeline_;
};

}  // namespace halo
