#pragma once

// The warp-specialised pipeline of the Hopper kernels.
//
// Producer warps fill rings of stages in shared memory, and consumer warpgroups multiply them. A
// kernel gives what differs: what each producer copies into a stage, the wgmmas of a step, and what
// becomes of the sums. The stages of a ring are numbered by an index that runs on through all
// tiles.

#include "core/pdl.cuh"
#include "core/tma.cuh"
#include "mma/accumulators.cuh"
#include "mma/stage.cuh"
#include "mma/wgmma.cuh"

/// The barriers of kStages stages, in shared memory. In a cluster, a copy may fill a stage in every
/// block, so that is free only once the consumers of all have released it.
template <int kStageCount, int kClusterSize = 1>
struct Ring {
  static constexpr int kStages = kStageCount, kCluster = kClusterSize;

  Barrier full[kStages], empty[kStages];

  /// A ring that never wraps round needs no `consumer_warps`.
  CUPOLA_DEVICE void init(u32 producers, u32 consumer_warps) {
    for (Barrier& barrier : full) barrier.init(producers);
    for (Barrier& barrier : empty) {
      if (consumer_warps > 0) barrier.init(consumer_warps * kCluster);
    }
  }

  /// For a consumer, which is a whole warp, and has waited for the previous kernel.
  CUPOLA_DEVICE void wait(u32 index) const { full[index % kStages].wait(index / kStages); }
  CUPOLA_DEVICE void release(u32 index) {
    if constexpr (kCluster == 1) {
      if (is_elected()) empty[index % kStages].arrive();
    } else if (const u32 lane = threadIdx.x % 32; lane < kCluster) {
      empty[index % kStages].arrive_in_block(lane);
    }
  }
};

/// A copy policy says which threads of a producer take part, and how they tell a barrier that their
/// part of a stage is in. With TMA one lane arrives, and starts copies that count bytes.
struct TmaCopy {
  static constexpr bool kTakesAllWarps = false;

  static CUPOLA_DEVICE bool takes_part() { return is_elected(); }

  template <class Function>
  static CUPOLA_DEVICE void fill(Barrier& full, u32 bytes, Function copy) {
    full.arrive_expecting(bytes);
    copy();
  }
};

/// One producer has a whole warpgroup. All its threads start cp.asyncs, and the first may start
/// copies by TMA too, which are the `bytes`.
struct WarpgroupCopy {
  static constexpr bool kTakesAllWarps = true;
  static constexpr u32 kArrivals = kWarpgroupThreads + 1;

  static CUPOLA_DEVICE bool takes_part() { return true; }
  static CUPOLA_DEVICE bool is_first() { return threadIdx.x % kWarpgroupThreads == 0; }

  template <class Function>
  static CUPOLA_DEVICE void fill(Barrier& full, u32 bytes, Function copy) {
    if (is_first()) full.arrive_expecting(bytes);
    copy();
    full.arrive_after_copies();
  }
};

/// Weights may be fetched while the previous kernel runs, and activations only after it.
enum class Source { weights, activations };

/// Fills a ring's stages one after another, as they come free.
template <Source kSource, class Ring, class Copy = TmaCopy>
class Producer {
 public:
  CUPOLA_DEVICE explicit Producer(Ring& ring) : ring_(ring) {
    if constexpr (kSource == Source::activations) wait_for_previous_kernel();
  }

  /// How many stages it has filled.
  CUPOLA_DEVICE u32 index() const { return index_; }

  /// Calls copy(stage, barrier) to bring `bytes` to the next stage.
  template <class Function>
  CUPOLA_DEVICE void fill(u32 bytes, Function copy) {
    // No stage comes free before the previous kernel ends, which a barrier may not wait out.
    if (kSource == Source::weights && index_ == kStages) wait_for_previous_kernel();
    const u32 stage = index_ % kStages;
    if (index_ >= kStages) ring_.empty[stage].wait(index_ / kStages - 1);
    Copy::fill(ring_.full[stage], bytes, [&] { copy(stage, ring_.full[stage]); });
    ++index_;
  }

  /// In a cluster, keeps this block alive until the others have done with its barriers.
  CUPOLA_DEVICE void finish() const {
    static_assert(kSource == Source::activations);
    if constexpr (Ring::kCluster > 1) {
      for (u32 last = index_ - op::min<u32>(index_, kStages); last < index_; ++last)
        ring_.empty[last % kStages].wait(last / kStages);
    }
  }

 private:
  static constexpr int kStages = Ring::kStages;

  Ring& ring_;
  u32 index_ = 0;
};

/// A consumer's loop over `steps` stages from index `first` on. The last step's wgmmas are still
/// running when it returns, so with kReleases the caller releases that stage.
///
/// prepare(stage, step) does what need not wait for the stage. It returns a function that starts
/// the step's wgmmas as one group. That may first transform an operand on its way to registers.
/// With kWaits it also waits for them, and no stage is left for the caller to release.
template <bool kReleases = true, int kUnroll = 1, bool kWaits = false, class Ring, class Sums,
          class Function>
CUPOLA_DEVICE void mainloop(Ring& ring, u32 first, u32 steps, Sums& sums, Function prepare) {
#pragma unroll(kUnroll)
  for (u32 step = 0; step < steps; ++step) {
    const auto multiply = prepare((first + step) % Ring::kStages, step);
    ring.wait(first + step);
    multiply();
    if constexpr (kReleases && kWaits) {
      ring.release(first + step);
    } else if constexpr (kReleases) {
      if (kUnroll == 1 || step > 0) wait_for_wgmmas<1>(sums);
      if (step > 0) ring.release(first + step - 1);
    }
  }
}

/// A thread's role. The block's first kWarpgroups are consumers, and the warps after them
/// producers. Config also has kPingPong, and the budgets kConsumerRegisters and kProducerRegisters,
/// which are zero if all keep what they start with. jit/roles.h prints these.
template <class Config, class Copy = TmaCopy>
class Pipeline {
 public:
  static constexpr int kWarpgroups = Config::kWarpgroups, kWarps = 4 * kWarpgroups;

  template <Source kSource, class Ring>
  static CUPOLA_DEVICE Producer<kSource, Ring, Copy> producer(Ring& ring) {
    return Producer<kSource, Ring, Copy>(ring);
  }

  CUPOLA_DEVICE u32 warp() const { return warp_; }
  CUPOLA_DEVICE u32 warpgroup() const { return warp_ / 4; }

  /// Has one thread call `init` on the barriers, and another prefetch the maps. All then meet.
  template <class Function, class... Maps>
  CUPOLA_DEVICE void open(Function init, const Maps&... maps) const {
    if (warp_ == 0 && is_elected()) init(), Barrier::publish();
    if (threadIdx.x == 32 * kWarps) (maps.prefetch(), ...);
    __syncthreads();
  }

  /// The consumers call `consume`, and each of the `producers` gets a warp.
  template <class Consumer, class... Producers>
  CUPOLA_DEVICE void run(Consumer consume, Producers... producers) const {
    if (sizeof...(Producers) == 0 || warp_ < kWarps) {
      if constexpr (kReallocates)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Config::kConsumerRegisters));
      consume();
    } else {
      if constexpr (kReallocates)
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Config::kProducerRegisters));
      u32 own = kWarps;
      if (Copy::takes_part())
        (void)(((Copy::kTakesAllWarps || warp_ == own++) && (producers(), true)) || ...);
    }
  }

  // With kPingPong the warpgroups start their wgmmas in turn, so that the scalar work of each
  // overlaps the others' products. Every pass must meet a wait.

  CUPOLA_DEVICE void wait_for_turn() const {
    if constexpr (Config::kPingPong) wait_at<2 * kWarpgroupThreads>(1 + warpgroup());
  }
  CUPOLA_DEVICE void pass_turn() const {
    if constexpr (Config::kPingPong)
      arrive_at<2 * kWarpgroupThreads>(1 + (warpgroup() + 1) % kWarpgroups);
  }
  /// Where all take equally many turns, these two make the first pass and meet the last.
  CUPOLA_DEVICE void start_turns() const {
    if (warpgroup() == kWarpgroups - 1) pass_turn();
  }
  CUPOLA_DEVICE void end_turns() const {
    if (warpgroup() == 0) wait_for_turn();
  }

  /// The number of a barrier for this warpgroup alone.
  CUPOLA_DEVICE u32 own_barrier() const { return 1 + kWarpgroups + warpgroup(); }

 private:
  static constexpr bool kReallocates = Config::kConsumerRegisters > 0;

  const u32 warp_ = uniform_number();
};
