#pragma once

// Convolution and matmul by weights, on Hopper's TMA and wgmma.
//
// A block takes a tile of pixels and of output channels, and with kSplit > 1 a share of the input
// channels. A step brings some channels of the input patch, once, and their weights for every tap:
// a tap is then only a descriptor that starts further on. A matmul is an image of one line, with
// one tap. One producer brings the patches, and another the weights. With a folded norm, the last
// consumer warpgroup has the moments to see to.

#include "core/window.cuh"
#include "gemm/row_moments.cuh"
#include "mma/pipeline.cuh"

namespace tma {

template <class Index>
struct Sizes {
  Index height, width;  ///< Of the result.
};

/// A patch in shared memory has a row of kStepBytes for each pixel. wgmma reads eight adjacent rows
/// at a time, so a filter with a stride keeps each phase of the columns in a plane of its own.
/// Config has kPlanes, each of kPatchHeight by kPatchWidth pixels, and kLineStep: how many of those
/// lines lie between two of the result's.
template <class Config>
struct Layout {
  static constexpr Window kDown = Config::kDown, kAlong = Config::kAlong;
  static constexpr int kPlanes = Config::kPlanes, kWidth = Config::kPatchWidth;
  static constexpr int kBoxBytes = Config::kPatchHeight * kWidth * Config::kStepBytes;
  static constexpr int kPlaneBytes = sizeof(Config::Shared::patch[0][0]);

  /// A tile of one line fills the sums' rows in turn, and any other has eight for each line.
  static constexpr int kLine = Config::kTileHeight == 1 ? Config::kRowGroups * kWarpgroupRows : 8;
  static constexpr int kGroupBytes =
      (kLine == 8 ? Config::kLineStep * kWidth : 8) * Config::kStepBytes;

  static __device__ constexpr int start_of(int tap) {
    const int y = tap / kAlong.taps * kDown.dilation, x = tap % kAlong.taps * kAlong.dilation;
    return x % kAlong.stride * kPlaneBytes + (y * kWidth + x / kAlong.stride) * Config::kStepBytes;
  }
};

template <class Config, class Epilogue, class Norm>
class Block {
  using Index = typename Config::Index;
  using Patch = Layout<Config>;
  static constexpr int kColumns = Config::kColumns, kSplit = Config::kSplit;
  static constexpr int kLayers = kLayersOf<Epilogue>, kTileResults = kColumns / kLayers;
  static constexpr int kStages = Config::kStages, kStepBytes = Config::kStepBytes;
  static constexpr int kStepChannels = kStepBytes / sizeof(typename Config::Element);
  static constexpr int kSteps = (Config::kChannels + kStepChannels - 1) / kStepChannels;
  static constexpr int kStepsEach = (kSteps + kSplit - 1) / kSplit;
  static constexpr int kTaps = Patch::kDown.taps * Patch::kAlong.taps;
  using Shared = typename Config::Shared;
  static constexpr int kWarps = Config::kThreads / 32;  // Those that multiply.
  static constexpr int kConsumers = Pipeline<Config>::kWarps;
  static constexpr int kReaders = kHasParts<Norm> ? kWarps : kConsumers;  // Of the stages.
  static constexpr bool kWraps = kStepsEach > kStages;

  using Tile = Pixels<Index, Config::kTileHeight, Config::kTileWidth, Patch::kLine>;
  using WarpSums = Accumulators<typename Config::Atom, kMmaRows, kColumns / Config::kColumnGroups>;
  using Results = DirectStore<Config, EpilogueWith<Epilogue, Norm>, Tile, WarpSums, Norm>;

 public:
  CUPOLA_DEVICE Block(u32 tile, Sizes<Index> sizes)
      : shared_(dynamic_shared<Shared>()),
        rank_(tile % kSplit),
        slice_(tile / kSplit % kSlices),
        tile_(sizes.height, sizes.width, tile / kSplit / kSlices),
        steps_(kSteps % kSplit == 0 ? kStepsEach
                                    : op::min(kStepsEach, kSteps - rank_ * kStepsEach)) {}

  /// `image` has the axes (channel, x, y, image). `filter` has (tap and channel) and four for the
  /// output channel, which put those in the order of interleave(). So has the epilogue's `partner`,
  /// and the boxes of both are then half of a warp's columns.
  CUPOLA_DEVICE void run(const TensorMap& image, const TensorMap& filter, const Epilogue& epilogue,
                         const Norm& norm, Trigger trigger, const TensorMap* partner = nullptr) {
    const Pipeline<Config> pipeline;
    const auto init = [&] {
      shared_.ring.init(2, kWraps ? kReaders : 0);
      if constexpr (kSplit > 1) Results::open(shared_, rank_);
    };
    pipeline.open(init, filter, image);
    if constexpr (kSplit > 1) arrive_in_cluster();
    pipeline.run(
        [&] {
          !kFolds<Norm> || pipeline.warp() < kWarps ? multiply(epilogue, norm, trigger)
                                                    : take_moments(norm);
        },
        [&] { fetch_filter(filter, partner); }, [&] { fetch_patch(image); });
    if (kSplit > 1 && pipeline.warp() >= kConsumers) __syncwarp(), wait_for_cluster();
  }

 private:
  static constexpr int kSlices = (Config::kResultColumns + kTileResults - 1) / kTileResults;
  static constexpr int kGroup = 4 * Results::kLaneColumns;  // Of the columns that are interleaved.
  /// The barriers at which the others, and those who took them, wait for the moments.
  static constexpr u32 kShared = 2, kTaken = 3;

  CUPOLA_DEVICE int channel_at(int step) const {
    return (rank_ * kStepsEach + step) * kStepChannels;
  }

  /// Calls fetch(stage, step, barrier) for each step, as its stage comes free.
  template <Source kSource, int kBytes, class Function>
  CUPOLA_DEVICE void feed(Function fetch) {
    auto producer = Pipeline<Config>::template producer<kSource>(shared_.ring);
#pragma unroll 1
    while (producer.index() < steps_) {
      const u32 step = producer.index();
      __builtin_assume(step < kStepsEach);
      producer.fill(kBytes, [&](u32 stage, const Barrier& landed) { fetch(stage, step, landed); });
    }
  }

  CUPOLA_DEVICE void fetch_filter(const TensorMap& filter, const TensorMap* partner) {
    constexpr int kBoxes = kLayers == 1 ? 1 : 2 * Config::kColumnGroups, kBox = kColumns / kBoxes;
    feed<Source::weights, sizeof(Shared::filter[0])>(
        [&](u32 stage, int step, const Barrier& landed) {
          CUPOLA_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
            const int depth = tap * kSteps * kStepChannels + channel_at(step);
            CUPOLA_UNROLL for (int box = 0; box < kBoxes; ++box) {
              const TensorMap& map = box % 2 == 0 ? filter : *partner;
              const int group = slice_ * (kTileResults / kGroup) + box / 2 * (kBox / kGroup);
              map.copy<Config::kReadOnce>(
                  shared_address(shared_.filter[stage][tap]) + box * kBox * kStepBytes,
                  {depth, 0, 0, 0, group}, landed);
            }
          }
        });
  }

  CUPOLA_DEVICE void fetch_patch(const TensorMap& image) {
    const int x = Patch::kAlong.first_read(tile_.x), y = Patch::kDown.first_read(tile_.y);
    const int number = tile_.image;
    prepare_copy(x ^ y ^ number ^ channel_at(0), &image);
    feed<Source::activations, Patch::kPlanes * Patch::kBoxBytes>(
        [&](u32 stage, int step, const Barrier& landed) {
          CUPOLA_UNROLL for (int plane = 0; plane < Patch::kPlanes; ++plane) {
            image.copy(shared_address(shared_.patch[stage][plane]),
                       {channel_at(step), x + plane, y, number}, landed);
          }
        });
  }

  CUPOLA_DEVICE void multiply(const Epilogue& epilogue, const Norm& norm, Trigger trigger) {
    const u32 warpgroup = uniform_number<kWarpgroupThreads>(),
              down = warpgroup % Config::kRowGroups;
    WarpSums sums{
        int(down * kWarpgroupRows + threadIdx.x / 32 % 4 * kMmaRows),
        int(warpgroup / Config::kRowGroups % Config::kColumnGroups * 8 * WarpSums::kAcross), 0};
    Results results(epilogue_with(epilogue, norm),
                    {tile_, 0, Index(slice_ * kTileResults), Config::kResultColumns, rank_}, sums,
                    shared_);

    const u64 left = describe_matrix<kStepBytes, Patch::kGroupBytes>(shared_address(shared_.patch) +
                                                                     down * 8 * Patch::kGroupBytes);
    const u64 right =
        describe_matrix<kStepBytes>(shared_address(shared_.filter) + sums.column * kStepBytes);
    if constexpr (kSplit > 1) wait_for_cluster();
    wait_for_previous_kernel();
    trigger.reach(Trigger::kAfterWait);

    results.load();

    const auto prepare = [&](u32 stage, u32 step) {
      __builtin_assume(step < kStepsEach);
      const u64 a = left + stage * u32{sizeof(Shared::patch[0]) / kChunkBytes};
      const u64 b = right + stage * u32{sizeof(Shared::filter[0]) / kChunkBytes};
      return [&sums, a, b] { multiply_taps(sums, a, b); };
    };
    mainloop<kWraps, 1, Config::Atom::kPromotes>(shared_.ring, 0, steps_, sums.at[0], prepare);
    trigger.reach(Trigger::kAfterLoad);
    if constexpr (kFolds<Norm>) wait_at<32 * kConsumers>(kShared);
    wait_for_wgmmas<0>(sums.at[0]);
    trigger.reach(Trigger::kAfterMath);

    results.finish(sums, shared_.moments, norm);
  }

  static CUPOLA_DEVICE void multiply_taps(WarpSums& sums, u64 patch, u64 filter) {
    constexpr int kChunks = kStepBytes / kChunkBytes;
    const auto for_taps = [&](auto f) {
      CUPOLA_UNROLL for (int tap = 0; tap < kTaps; ++tap)
          f(patch + Patch::start_of(tap) / kChunkBytes, filter + tap * kColumns * kChunks);
    };
    if constexpr (Config::Atom::kPromotes) {
      for_taps([&](u64 a, u64 b) {
        add_promoted<Config, WarpSums::kAcross * kMmaColumns, kChunks>(sums.at[0], a, b);
      });
    } else {
      start_wgmmas(sums.at[0], [&] {
        for_taps([&](u64 a, u64 b) {
          CUPOLA_UNROLL for (int chunk = 0; chunk < kChunks; chunk += 2)
              Config::wgmma(sums.at[0], a + chunk, b + chunk);
        });
      });
    }
  }

  CUPOLA_DEVICE void take_moments(const Norm& norm) {
    Moments<Config, Norm, Tile, kWarpgroupThreads> moments(norm, tile_, slice_ * kSplit + rank_);
    if constexpr (kSplit > 1) wait_for_cluster();
    wait_for_previous_kernel();
    moments.load();
#pragma unroll 1
    for (u32 step = 0; kReaders > kWarps && step < steps_; ++step) {
      shared_.ring.wait(step);
      moments.take(shared_.patch[step % kStages], step);
      __syncwarp();
      if constexpr (kWraps) shared_.ring.release(step);
    }
    moments.share(shared_.moments);
    arrive_at<32 * kConsumers>(kShared);
    wait_at<kWarpgroupThreads>(kTaken);
    moments.store_normalized(shared_.moments);
  }

  Shared& shared_;
  const int rank_;
  const u32 slice_;
  const Tile tile_;
  const u32 steps_;
};

}  // namespace tma
