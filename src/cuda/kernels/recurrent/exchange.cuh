#pragma once

// How the blocks of a team give each other the hidden states of a step. Each way has:
//
//   send(step, row, unit, chunk)   is called by all the lanes that made a chunk, but not for the
//                                  last step
//   receive(step, states)          waits for them all, and for the block's other threads.
//                                  `states(row)` is where the result has them.
//   buffer(step)                   says where in `hidden` a step finds them

#include "core/barrier.cuh"
#include "recurrent/product.cuh"

namespace recurrent {

/// A team of one.
template <class Config>
struct WithinBlock {
  typename Config::Shared& shared;

  static CUPOLA_DEVICE int buffer(i64) { return 0; }

  CUPOLA_DEVICE void send(i64, int row, int unit, Chunk chunk) const {
    if (threadIdx.x % kChunkElements<typename Config::Element> == 0) {
      *reinterpret_cast<Chunk*>(&shared.hidden[0][row][unit]) = chunk;
    }
  }

  template <class States>
  CUPOLA_DEVICE void receive(i64, States) const {
    __syncthreads();
  }
};

/// Blocks write to each other's shared memory. Two buffers are enough, as no block gets two steps
/// ahead of another, whose states it needs.
template <class Config>
class WithinCluster {
  using T = typename Config::Element;

 public:
  /// The barrier for the cluster also keeps others from writing before this block has laid out
  /// its initial states.
  explicit CUPOLA_DEVICE WithinCluster(typename Config::Shared& shared) : shared_(shared) {
    if (threadIdx.x < 2) shared.filled[threadIdx.x].init(1), Barrier::publish();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  static CUPOLA_DEVICE int buffer(i64 step) { return step & 1; }

  CUPOLA_DEVICE void send(i64 step, int row, int unit, Chunk chunk) const {
    const int next = buffer(step + 1);
    Run<f32, 4> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) words.at[i] = __uint_as_float(chunk.at[i]);
#pragma unroll
    for (int first = 0; first < Config::kTeam; first += kChunkElements<T>) {
      const int rank = first + threadIdx.x % kChunkElements<T>;
      if (rank >= Config::kTeam) break;
      Remote::in_block(rank, &shared_.hidden[next][row][unit], shared_.filled[next]).send(0, words);
    }
  }

  template <class States>
  CUPOLA_DEVICE void receive(i64 step, States) const {
    Barrier& filled = shared_.filled[buffer(step + 1)];
    if (threadIdx.x == 0) filled.arrive_expecting(Config::kBatch * Config::kPitch * sizeof(T));
    __syncthreads();
    filled.wait(step >> 1);
  }

 private:
  typename Config::Shared& shared_;
};

/// A result that starts as these words has not been written yet. They are NaN in every dtype.
constexpr u32 kUnwritten = ~0u;

CUPOLA_DEVICE void mark_unwritten(void* result, i64 chunks) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  if (i < chunks) static_cast<Chunk*>(result)[i] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
}

/// Each half of the chunk appears to other blocks at once, and has a NaN of another kind in the
/// place of kUnwritten.
CUPOLA_DEVICE void publish(void* to, Chunk c) {
  const auto high = [](u32 word) { return word == kUnwritten ? kUnwritten >> 1 : word; };
  asm volatile(
      "{.reg .b64 a, b; mov.b64 a, {%1, %2}; mov.b64 b, {%3, %4};"
      " st.relaxed.gpu.global.v2.b64 [%0], {a, b};}" ::"l"(to),
      "r"(c.at[0]), "r"(high(c.at[1])), "r"(c.at[2]), "r"(high(c.at[3]))
      : "memory");
}

/// Blocks read the result until it has been written. So the states are their own flags, and a step
/// takes one trip to the L2 cache and back, where a barrier would add another. The launch must be
/// cooperative, and follow mark_unwritten().
template <class Config>
struct ThroughMemory {
  using T = typename Config::Element;
  static constexpr int kPerRow = Config::kPitch / kChunkElements<T>;
  static constexpr int kChunks = Config::kBatch * kPerRow, kInFlight = Config::kInFlight;

  typename Config::Shared& shared;

  static CUPOLA_DEVICE int buffer(i64) { return 0; }
  CUPOLA_DEVICE void send(i64, int, int, Chunk) const {}

  template <class States>
  CUPOLA_DEVICE void receive(i64, States states) const {
#pragma unroll 1
    for (u32 first = threadIdx.x; first < kChunks; first += kInFlight * Config::kThreads) {
      const auto for_each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const u32 at = first + i * Config::kThreads;
          if (kChunks % (kInFlight * Config::kThreads) == 0 || at < kChunks) {
            visit(i, at / kPerRow, at % kPerRow * kChunkElements<T>);
          }
        }
      };
      Chunk chunks[kInFlight];
      for_each([&](int i, int row, int unit) { chunks[i] = observe(states(row) + unit); });
      for (int tries = 0;; ++tries) {
        bool is_missing = false;
        for_each([&](int i, int, int) { is_missing |= !is_written(chunks[i]); });
        if (!is_missing) break;
        if (tries == kMostTries) __trap();
        for_each([&](int i, int row, int unit) {
          if (!is_written(chunks[i])) chunks[i] = observe(states(row) + unit);
        });
      }
      for_each([&](int i, int row, int unit) {
        *reinterpret_cast<Chunk*>(&shared.hidden[0][row][unit]) = chunks[i];
      });
    }
    __syncthreads();
  }

 private:
  static constexpr int kMostTries = 1 << 26;

  static CUPOLA_DEVICE bool is_written(Chunk c) { return max(c.at[1], c.at[3]) != kUnwritten; }

  static CUPOLA_DEVICE Chunk observe(const void* from) {
    Chunk c;
    asm volatile(
        "{.reg .b64 a, b; ld.relaxed.gpu.global.v2.b64 {a, b}, [%4];"
        " mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b;}"
        : "=r"(c.at[0]), "=r"(c.at[1]), "=r"(c.at[2]), "=r"(c.at[3])
        : "l"(from)
        : "memory");
    return c;
  }
};

}  // namespace recurrent
