#pragma once

// A depthwise convolution, with the convolution before it that expands the channels and the 1x1
// after it that projects them, if there are such: an inverted residual block as one kernel.
//
// A block takes a tile of pixels and a slice of the expanded channels, which never leave the chip.
// depthwise/filter.cuh expands and filters them. With a projection they then pass through shared
// memory, and the slices are the blocks of a cluster, which share its depth.
//
// The layers are all of one type of floats, or all of eight-bit integers. Config::Expanded is the
// type that the filter reads, and Config::Filtered that of its result after the activation.

#include "core/pdl.cuh"
#include "depthwise/filter.cuh"
#include "mma/direct_store.cuh"

namespace depthwise {

template <class Config, class T>
CUPOLA_DEVICE void store_pair(T* to, const FilteredValue<Config> (&pair)[2]) {
  if constexpr (Config::kQuantizes) {
    u32 word;
    store_quantized<4>(reinterpret_cast<T*>(&word), {pair[0], pair[1], 0, 0});
    *reinterpret_cast<u16*>(to) = word;
  } else {
    store_run(to, pair);
  }
}

/// The filtered channels go straight to the result.
template <class Config>
class Store {
  using T = typename Config::Filtered;
  using Index = typename Config::Index;
  using Tile = Pixels<Index, Config::kTileHeight, Config::kTileWidth>;

 public:
  using Arguments = T*;
  using Shared = typename Config::Shared;

  CUPOLA_DEVICE Store(T* result, Shared&, const Tile& tile, u32 slice)
      : result_(result), tile_(tile), first_(slice * Config::kSliceChannels) {}

  CUPOLA_DEVICE void put(u32 y, u32 x, u32 channel, const FilteredValue<Config> (&pair)[2]) const {
    const Index down = tile_.y + y, along = tile_.x + x;
    const Index pixel = (tile_.image * tile_.height + down) * tile_.width + along;
    if ((down < tile_.height) & (along < tile_.width) & (first_ + channel < Config::kChannels)) {
      store_pair<Config>(result_ + pixel * Config::kChannels + first_ + channel, pair);
    }
  }

  CUPOLA_DEVICE void finish(Trigger trigger) { trigger.reach(Trigger::kAfterMath); }

 private:
  T* const result_;
  const Tile& tile_;
  const u32 first_;
};

/// They are multiplied by the projection's weights. kRowGroups by kColumnGroups warps share that.
template <class Config, class Epilogue>
class Project {
  using Atom = typename Config::Atom;
  using Value = FilteredValue<Config>;
  using Index = typename Config::Index;
  using Tile = Pixels<Index, Config::kTileHeight, Config::kTileWidth>;
  static constexpr int kRowGroups = Config::kRowGroups, kColumnGroups = Config::kColumnGroups;
  static constexpr int kWarpRows = Config::kWarpRows;
  static constexpr int kSteps = (Config::kSliceChannels + Atom::kDepth - 1) / Atom::kDepth;
  using WarpSums = Accumulators<Atom, kWarpRows, Config::kColumns / kColumnGroups>;
  using Results = DirectStore<Config, Epilogue, Tile, WarpSums>;

 public:
  struct Arguments {
    const void* weights;
    Epilogue epilogue;
  };
  using Shared = typename Config::Shared;

  /// A warp with no share gets rows past the tile, and so no results.
  CUPOLA_DEVICE Project(const Arguments& arguments, Shared& shared, const Tile& tile, u32 slice)
      : shared_(shared),
        first_(slice * Config::kSliceChannels),
        sums_{int(uniform_number() / kColumnGroups * kWarpRows),
              int(uniform_number() % kColumnGroups * (Config::kColumns / kColumnGroups)), 0},
        results_(arguments.epilogue, {tile, 0, 0, Config::kResultColumns, int(slice)}, sums_,
                 shared) {
    copy_array<Config::kThreads>(
        shared.weights, static_cast<const u8*>(arguments.weights) + slice * sizeof(shared.weights));
    if constexpr (Config::kSplit > 1) {
      if (threadIdx.x == 0) Results::open(shared, slice), Barrier::publish();
      __syncwarp();
      arrive_in_cluster();
    }
  }

  CUPOLA_DEVICE void put(u32 y, u32 x, u32 channel, const Value (&pair)[2]) const {
    // A spare channel has zero weights, but a float may be infinite.
    const bool is_spare = is_float<typename Config::Filtered> &&
                          Config::kChannels % Config::kSliceChannels != 0 &&
                          first_ + channel >= Config::kChannels;
    const Value values[2] = {is_spare ? Value{} : pair[0], is_spare ? Value{} : pair[1]};
    store_pair<Config>(&shared_.filtered.at[y * Config::kTileWidth + x][channel], values);
  }

  CUPOLA_DEVICE void finish(Trigger trigger) {
    results_.load();
    __syncthreads();
    if (sums_.row < Tile::kCount) {
      CUPOLA_UNROLL for (int step = 0; step < kSteps; ++step) {
        sums_.multiply(
            [&](int i) {
              return shared_.filtered.load_a(sums_.row + i * kMmaRows, step * Atom::kDepth);
            },
            [&](int j) {
              return shared_.weights[step][sums_.column / 16 + j].template load<Atom>();
            });
      }
    }
    trigger.reach(Trigger::kAfterMath);
    results_.finish(sums_);
  }

 private:
  Shared& shared_;
  const u32 first_;
  WarpSums sums_;
  Results results_;
};

/// One thread's part in fetching the patch. `input` is a factor (see gemm/cp_async_loader.cuh) with
/// a row for each pixel: the expansion's left one, or else the channels themselves. It has
/// kInputRuns runs of kInputRun elements, which are a chunk, or of bytes in memory half of one.
template <class Config, class Input>
class Fetcher {
  using T = typename Config::Element;
  using Index = typename Config::Index;
  using Patch = Layout<Config>;
  static constexpr int kRun = Config::kInputRun, kRunBytes = kRun * sizeof(T);
  static constexpr int kRuns = (Config::kExpands ? Patch::kDepth : Config::kSliceChannels) / kRun;
  /// A thread that computes takes whole pixels, so that positions within one are constants.
  static constexpr int kInPixel = Input::kInMemory ? kRuns : 1;
  static constexpr int kItems = Patch::kHeight * Patch::kUsedWidth * kInPixel;
  static constexpr int kEach = (kItems + Config::kThreads - 1) / Config::kThreads;

 public:
  /// This works out the addresses, and may precede the wait for the previous kernel.
  template <class Tile>
  CUPOLA_DEVICE Fetcher(const Input& input, typename Patch::Shared& patch, const Tile& tile,
                        const ImageSizes<Index>& sizes, u32 slice)
      : input_(input), patch_(patch) {
    CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) {
      const u32 item = i * Config::kThreads + threadIdx.x, run = item % kInPixel;
      const u32 x = item / kInPixel % Patch::kUsedWidth, y = item / kInPixel / Patch::kUsedWidth;
      to_[i] = Patch::slot(y, x) * sizeof(patch.at[0]) + run * kRunBytes;
      pixel_[i] = sizes.input_pixel(tile.image, Patch::kDown.first_read(tile.y) + y,
                                    Patch::kAlong.first_read(tile.x) + x);
      if constexpr (Input::kInMemory) {
        const u32 own = Config::kExpands ? run : slice * kRuns + run;
        from_[i] = input.locate(0, op::max<Index>(pixel_[i], 0), own);
        from_[i].is_inside &= (pixel_[i] >= 0) & (own < Config::kInputRuns);
        prepare_copy(to_[i] + from_[i].is_inside, from_[i].address);
      }
    }
  }

  CUPOLA_DEVICE void fetch() const {
    Copies<kEach> copies;
    u64 halves[kEach];
    CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) {
      if constexpr (kRunBytes < kChunkBytes) {
        halves[i] = *or_zeros(static_cast<const u64*>(from_[i].address), from_[i].is_inside);
      } else if constexpr (Input::kInMemory) {
        if (exists(i))
          copies.start(i, shared_address(&patch_) + to_[i], from_[i].address, from_[i].is_inside);
      } else {
        static_assert(Config::kExpands, "only the expansion's result is padded");
        Wide<T> values[kRuns][kRun] = {};
        CUPOLA_UNROLL for (int run = 0; run < Config::kInputRuns; ++run)
            input_.compute(0, op::max<Index>(pixel_[i], 0), run, values[run]);
        CUPOLA_UNROLL for (int run = 0; run < kRuns; ++run) {
          if (exists(i)) store_run(place(i) + run * kRun, values[run]);
        }
      }
    }
    CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) {
      if (kRunBytes < kChunkBytes && exists(i)) *reinterpret_cast<u64*>(place(i)) = halves[i];
    }
    copies.land();
    commit_copies();
  }

 private:
  static CUPOLA_DEVICE bool exists(int i) {
    return (i + 1) * Config::kThreads <= kItems || i * Config::kThreads + threadIdx.x < kItems;
  }
  CUPOLA_DEVICE T* place(int i) const { return &patch_.at[0][0] + to_[i] / sizeof(T); }

  const Input& input_;
  typename Patch::Shared& patch_;
  u32 to_[kEach];
  Index pixel_[kEach];
  Located from_[kEach];
};

/// Output is Store or Project.
template <class Config, class Output, class Input, class Inner, class Outer>
CUPOLA_DEVICE void run(u32 number, ImageSizes<typename Config::Index> sizes, const Input& input,
                       const Weights<Inner, Outer>& weights,
                       const typename Output::Arguments& arguments, Trigger trigger) {
  using Front = Filter<Config, Inner, Outer>;
  auto& shared = dynamic_shared<typename Config::Shared>();
  constexpr int kSlices = (Config::kChannels - 1) / Config::kSliceChannels + 1;
  const u32 slice = number % kSlices;
  const Pixels<typename Config::Index, Config::kTileHeight, Config::kTileWidth> tile(
      sizes.height, sizes.width, number / kSlices);

  // This part overlaps the previous kernel.
  Front front(weights, shared, tile, sizes, slice);
  Output output(arguments, shared, tile, slice);
  const Fetcher<Config, Input> fetcher(input, shared.patch, tile, sizes, slice);
  if constexpr (Config::kSplit > 1) wait_for_cluster();
  // This never traps. It ends a basic block, or the assembler would hoist the wait over the above.
  if (trigger.chosen < 0) __trap();
  wait_for_previous_kernel();
  trigger.reach(Trigger::kAfterWait);

  fetcher.fetch();
  wait_for_copies();
  __syncthreads();
  trigger.reach(Trigger::kAfterLoad);
  front.run(output);
  output.finish(trigger);
}

}  // namespace depthwise
