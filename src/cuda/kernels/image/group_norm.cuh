#pragma once

// A norm over the pixels of a channels-last image, and over groups of adjacent channels.
//
// The channels are cut into slabs of whole groups, and several blocks, the parts, take turns at the
// pixels of one image's slab. A thread keeps to one run of channels. If the parts are a cluster,
// one kernel does it all, and keeps the first kHeld steps of pixels in shared memory meanwhile.
// Otherwise the parts' moments pass through memory, from one kernel to the next.

#include "core/barrier.cuh"
#include "core/pdl.cuh"
#include "image/moments.cuh"

namespace group_norm {

template <class Index>
struct Sizes {
  Index images, pixels, parts;
};

/// Input is a factor [images, pixels, channels], as in gemm/cp_async_loader.cuh. The Epilogue's
/// sums are the normalised values. Unless kVariesByPixel, all else that it reads serves all pixels.
/// With kStoresInput, the input is also written to `stored` as it is normalised.
template <class Config, class Input>
class Block {
  using Index = typename Config::Index;
  using T = typename Config::Element;
  using Shared = typename Config::Shared;
  static constexpr int kThreads = Config::kThreads, kWidth = Config::kWidth, kSlab = Config::kSlab;
  static constexpr int kGroup = Config::kGroup, kGroups = kSlab / kGroup;
  static constexpr int kSlabs = Config::kChannels / kSlab, kHeld = Config::kHeld;
  /// The threads across a slab, and the pixels that a block takes in a step.
  static constexpr int kAcross = kSlab / kWidth, kRows = kThreads / kAcross;
  /// A run is in pieces, each of which lies within a group.
  static constexpr int kPiece = Config::kPiece, kPieces = kWidth / kPiece;
  static constexpr int kInFlight = Config::kInFlight;
  using Values = Run<T, kWidth>;

 public:
  CUPOLA_DEVICE Block(u32 tile, const Input& input, Sizes<Index> sizes)
      : shared_(dynamic_shared<Shared>()),
        input_(input),
        pixels_(sizes.pixels),
        parts_(sizes.parts) {
    const u32 row = threadIdx.x / kAcross, image = tile / kSlabs / parts_;
    // The blocks of a cluster are adjacent. Otherwise those that share lines of memory are.
    part_ = Config::kCluster > 1 ? tile % parts_ : tile / kSlabs % parts_;
    slab_ = Config::kCluster > 1 ? tile / parts_ % kSlabs : tile % kSlabs;
    image_ = Config::kBackwards ? sizes.images - 1 - image : image;
    first_ = part_ * kRows + row;
    steps_ = row < kRows && first_ < sizes.pixels
                 ? quotient<Index>(sizes.pixels - first_ - 1, parts_ * kRows) + 1
                 : 0;
  }

  template <class Epilogue>
  CUPOLA_DEVICE void run(Epilogue epilogue, T* stored, f32 epsilon, Trigger trigger) {
    constexpr int kCluster = Config::kCluster;
    if constexpr (kCluster > 1) arrive_in_cluster();
    begin(epilogue, trigger);
    hold();
    take_moments();
    trigger.reach(Trigger::kAfterLoad);
    if constexpr (kCluster == 1) {
      merge_threads([&](u32 group, const GroupMoments& all) { settle(group, all, epsilon); });
    } else {
      wait_for_cluster();  // Until a block has started, it has no shared memory to write to.
      merge_threads([&](u32 group, const GroupMoments& own) {
        CUPOLA_UNROLL for (u32 rank = 0; rank < kCluster; ++rank) {
          *in_block(rank, &shared_.parts[group][part_]) = own;
        }
      });
      meet_in_cluster();
      merge_groups<kThreads, kGroups>(
          kCluster, [&](u32 group, u32 part) { return shared_.parts[group][part]; },
          [&](u32 group, const GroupMoments& all) { settle(group, all, epsilon); });
    }
    normalize(epilogue, stored);
    trigger.reach(Trigger::kAfterMath);
  }

  /// Writes this block's share of moments [images, groups, parts].
  CUPOLA_DEVICE void measure(GroupMoments* moments, Trigger trigger) {
    wait_for_previous_kernel();
    trigger.reach(Trigger::kAfterWait);
    take_moments();
    let_next_kernel_start();
    merge_threads([&](u32 group, const GroupMoments& own) {
      moments[group_number(group) * parts_ + part_] = own;
    });
  }

  /// `moments` are in so many `parts`.
  template <class Epilogue>
  CUPOLA_DEVICE void apply(const GroupMoments* moments, u32 parts, Epilogue epilogue, T* stored,
                           f32 epsilon, Trigger trigger) {
    begin(epilogue, trigger);
    merge_groups<kThreads, kGroups>(
        parts, [&](u32 group, u32 part) { return moments[group_number(group) * parts + part]; },
        [&](u32 group, const GroupMoments& all) { settle(group, all, epsilon); });
    trigger.reach(Trigger::kAfterLoad);
    normalize(epilogue, stored);
    trigger.reach(Trigger::kAfterMath);
  }

 private:
  CUPOLA_DEVICE Index run_number() const { return slab_ * kAcross + threadIdx.x % kAcross; }
  CUPOLA_DEVICE Index pixel_at(Index step) const { return first_ + step * Index(parts_ * kRows); }
  CUPOLA_DEVICE i64 group_number(u32 group) const {
    return (i64{image_} * kSlabs + slab_) * kGroups + group;
  }

  template <class Epilogue>
  CUPOLA_DEVICE void begin(Epilogue& epilogue, Trigger trigger) const {
    if (!Config::kVariesByPixel && steps_ > 0) epilogue.prefetch(image_, 0, run_number());
    wait_for_previous_kernel();
    trigger.reach(Trigger::kAfterWait);
    if (!Config::kVariesByPixel && steps_ > 0) epilogue.load(image_, 0, run_number());
  }

  CUPOLA_DEVICE Values fetch(Index step) const {
    if constexpr (Input::kInMemory) {
      const auto [address, is_inside] = input_.locate(image_, pixel_at(step), run_number());
      return load_run<kWidth>(or_zeros(static_cast<const T*>(address), is_inside));
    } else {
      f32 wide[kWidth];
      input_.compute(image_, pixel_at(step), run_number(), wide);
      Values values;
      store_run(values.at, wide);
      return values;
    }
  }

  CUPOLA_DEVICE Values& held(Index step) const {
    return reinterpret_cast<Values*>(shared_.held)[step * kThreads + threadIdx.x];
  }

  /// A thread reads back only what it has put there itself, so there is no barrier.
  CUPOLA_DEVICE void hold() const {
    if constexpr (kHeld > 0) {
      const Index steps = op::min<Index>(steps_, kHeld);
      if constexpr (Input::kInMemory && sizeof(Values) == kChunkBytes && !kCopiesAreHeld) {
#pragma unroll 4
        for (Index step = 0; step < steps; ++step) {
          const auto [address, is_inside] = input_.locate(image_, pixel_at(step), run_number());
          copy_async(shared_address(&held(step)), address, is_inside);
        }
        commit_copies();
        wait_for_copies();
      } else {
        in_batches(
            0, steps, [&](Index step) { return fetch(step); },
            [&]<int N>(const Index(&at)[N], const Values(&values)[N]) {
              CUPOLA_UNROLL for (int i = 0; i < N; ++i) held(at[i]) = values[i];
            });
      }
    }
  }

  /// Calls use(steps, values) on arrays of several, and then of what is left.
  template <int N = kInFlight, class Load, class Use>
  CUPOLA_DEVICE void in_batches(Index first, Index end, Load load, Use use) const {
#pragma unroll 1
    for (; first + N <= end; Config::kBackwards ? end -= N : first += N) {
      Index steps[N];
      Values values[N];
      CUPOLA_UNROLL for (int i = 0; i < N; ++i) {
        steps[i] = (Config::kBackwards ? end - N : first) + i;
        values[i] = load(steps[i]);
      }
      use(steps, values);
    }
    if constexpr (N > 1) in_batches<1>(first, end, load, use);
  }

  template <class Use>
  CUPOLA_DEVICE void sweep(Use use) const {
    if constexpr (kHeld > 0) {
      in_batches(0, op::min<Index>(steps_, kHeld), [&](Index step) { return held(step); }, use);
    }
    if constexpr (!Config::kHoldsAll) {
      in_batches(kHeld, steps_, [&](Index step) { return fetch(step); }, use);
    }
  }

  /// Leaves each thread's in shared memory.
  CUPOLA_DEVICE void take_moments() const {
    GroupMoments own[kPieces] = {};
    sweep([&]<int N>(const Index(&)[N], const Values(&values)[N]) {
      const f32 count = own[0].count;
      CUPOLA_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
        own[piece].count = count;  // So that they share a division.
        own[piece].merge(GroupMoments::of<N * kPiece>(
            [&](int i) { return widen(values[i / kPiece].at[piece * kPiece + i % kPiece]); }));
      }
    });
    if (const u32 row = threadIdx.x / kAcross; row < kRows) {
      if (threadIdx.x % kAcross == 0) shared_.counts[row] = own[0].count;
      CUPOLA_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
        store_run(shared_.pieces[row][threadIdx.x % kAcross * kPieces + piece],
                  {own[piece].mean, own[piece].squares});
      }
    }
    __syncthreads();
  }

  template <class Put>
  CUPOLA_DEVICE void merge_threads(Put put) const {
    constexpr u32 kInGroup = kGroup / kPiece;
    const auto get = [&](u32 group, u32 i) {
      const auto [own] = load_run<2>(shared_.pieces[i / kInGroup][group * kInGroup + i % kInGroup]);
      return GroupMoments{shared_.counts[i / kInGroup], own[0], own[1]};
    };
    merge_groups<kThreads, kGroups>(kRows * kInGroup, get, put);
  }

  CUPOLA_DEVICE void settle(u32 group, const GroupMoments& all, f32 epsilon) const {
    store_run(shared_.settled[group], {all.mean, op::rsqrt(all.squares / all.count + epsilon)});
  }

  template <class Epilogue>
  CUPOLA_DEVICE void normalize(const Epilogue& epilogue, T* stored) const {
    __syncthreads();
    Run<f32, 2> settled[kPieces];
    CUPOLA_UNROLL for (int piece = 0; piece < kPieces; ++piece) {
      settled[piece] =
          load_run<2>(shared_.settled[(threadIdx.x % kAcross * kWidth + piece * kPiece) / kGroup]);
    }
    sweep([&]<int N>(const Index(&steps)[N], const Values(&values)[N]) {
      CUPOLA_UNROLL for (int i = 0; i < N; ++i) {
        const Index pixel = pixel_at(steps[i]);
        Epilogue own = epilogue;
        if constexpr (Config::kVariesByPixel) {
          own.prefetch(image_, pixel, run_number());
          own.load(image_, pixel, run_number());
        }
        f32 normal[kWidth];
        CUPOLA_UNROLL for (int lane = 0; lane < kWidth; ++lane) {
          const auto [mean, scale] = settled[lane / kPiece].at;
          normal[lane] = (widen(values[i].at[lane]) - mean) * scale;
        }
        own.finish(image_, pixel, run_number(), normal);
        if constexpr (Config::kStoresInput) {
          T* const line = stored + (image_ * pixels_ + pixel) * Config::kChannels;
          reinterpret_cast<Values*>(line)[run_number()] = values[i];
        }
      }
    });
  }

  Shared& shared_;
  const Input input_;
  const Index pixels_;
  const u32 parts_;
  u32 part_, slab_;
  Index image_, first_, steps_;
};

/// Has a block of kThreads make one of a group's `parts`.
template <int kThreads>
CUPOLA_DEVICE void merge(u32 group, const GroupMoments* moments, u32 parts, GroupMoments* totals) {
  constexpr u32 kWarps = kThreads / 32;
  __shared__ GroupMoments of_warps[kWarps];
  const u32 share = (parts + kWarps - 1) / kWarps;
  wait_for_previous_kernel();
  let_next_kernel_start();
  merge_groups<kThreads, kWarps>(
      share,
      [&](u32 warp, u32 i) {
        const u32 part = warp * share + i;
        const GroupMoments found = moments[i64{group} * parts + op::min(part, parts - 1)];
        return part < parts ? found : GroupMoments{};
      },
      [&](u32 warp, const GroupMoments& own) { of_warps[warp] = own; });
  __syncthreads();
  merge_groups<kThreads, 1>(
      kWarps, [&](u32, u32 warp) { return of_warps[warp]; },
      [&](u32, const GroupMoments& all) { totals[group] = all; });
}

}  // namespace group_norm
