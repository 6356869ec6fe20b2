#pragma once

// The two ways to multiply a step. A crew, which is a warp or a warpgroup, takes a rectangle of the
// block's tile and every kDepthCrews-th pair of chunks. Both leave the sums in mma's layout.

#include "product_stage.cuh"

namespace product {

/// Which part of the block's work this thread's crew has.
template <class Config>
struct Crew {
  static constexpr int kThreads = Config::kWarpgroups ? 128 : 32;
  static constexpr int kRows = Config::kRows / Config::kRowCrews;
  static constexpr int kColumns = Config::kColumns / Config::kColumnCrews;
  static_assert(Config::kThreads ==
                kThreads * Config::kRowCrews * Config::kColumnCrews * Config::kDepthCrews);

  int row, column, depth;

  CUPOLA_DEVICE Crew() {
    // The shuffle shows the assembler that the number is uniform, as descriptors must be.
    const u32 number = __shfl_sync(~0u, threadIdx.x / kThreads, 0);
    row = number % Config::kRowCrews * kRows;
    column = number / Config::kRowCrews % Config::kColumnCrews * kColumns;
    depth = number / (Config::kRowCrews * Config::kColumnCrews) % Config::kDepthCrews;
  }
};

/// By mma.sync, on sm_80 and later.
template <class Config>
struct WarpMath {
  using T = typename Config::Element;
  using Part = Crew<Config>;
  static constexpr int kDown = Part::kRows / kMmaRows, kAcross = Part::kColumns / kMmaColumns;
  /// How many steps may still be reading their stages when multiply() returns.
  static constexpr int kLag = 0;

  Part crew;
  Accumulator sums[kDown][kAcross] = {};

  CUPOLA_DEVICE int first_row() const { return crew.row; }
  CUPOLA_DEVICE void publish_stage() {}

  template <int kSteps>
  CUPOLA_DEVICE void multiply(const Stage<Config::kRows>* left,
                              const Stage<Config::kColumns>* right) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) multiply(shared_address(left + i), shared_address(right + i));
  }

  CUPOLA_DEVICE void multiply(SharedAddress left, SharedAddress right) {
    const u32 lane = threadIdx.x % 32;
    constexpr u32 kBlockBytes = 16 * kStepChunks * kChunkBytes;
#pragma unroll
    for (int pair = 0; pair < kStepChunks / 2; pair += Config::kDepthCrews) {
      const u32 chunk = 2 * (pair + crew.depth);
      const u32 a_at = left + place_in_stage(crew.row + lane % 16, chunk + lane / 16);
      const u32 b_at =
          right + place_in_stage(crew.column + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2);
      Matrices a[kDown], b[kAcross / 2];
#pragma unroll
      for (int i = 0; i < kDown; ++i) a[i] = to_operands<T>(load_matrices(a_at + i * kBlockBytes));
#pragma unroll
      for (int j = 0; j < kAcross / 2; ++j)
        b[j] = to_operands<T>(load_matrices(b_at + j * kBlockBytes));
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          mma<T>(sums[i][j], {a[i].at[0], a[i].at[1], a[i].at[2], a[i].at[3]},
                 {b[j / 2].at[j % 2 * 2], b[j / 2].at[j % 2 * 2 + 1]});
        }
      }
    }
  }

  CUPOLA_DEVICE void finish() {}
};

/// By wgmma, on sm_90a, which reads the stages itself while the threads go on. The instruction
/// names every accumulator, so the one for this width is printed, as Config::wgmma().
template <class Config>
struct WarpgroupMath {
  using Part = Crew<Config>;
  static_assert(Part::kRows == 4 * kMmaRows && is_half<typename Config::Element>);
  static constexpr int kDown = 1, kAcross = Part::kColumns / kMmaColumns;
  static constexpr int kLag = 1;

  Part crew;
  Accumulator sums[kDown][kAcross] = {};

  CUPOLA_DEVICE int first_row() const { return crew.row + threadIdx.x / 32 % 4 * kMmaRows; }

  /// Orders this thread's writes to a stage before the tensor cores' reads, given a barrier too.
  CUPOLA_DEVICE void publish_stage() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  template <int kSteps>
  CUPOLA_DEVICE void multiply(const Stage<Config::kRows>* left,
                              const Stage<Config::kColumns>* right) {
    const u64 a = descriptor(shared_address(left), crew.row),
              b = descriptor(shared_address(right), crew.column);
    pin_sums();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < kStepChunks; chunk += 2 * Config::kDepthCrews) {
        Config::wgmma(sums[0], a + i * Config::kRows * kStepChunks + chunk,
                      b + i * Config::kColumns * kStepChunks + chunk);
      }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLag) : "memory");
    pin_sums();
  }

  CUPOLA_DEVICE void finish() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin_sums();
  }

 private:
  /// An address in chunks, 1024 bytes from each eight rows to the next, and the 128-byte swizzle.
  CUPOLA_DEVICE u64 descriptor(SharedAddress stage, int row) const {
    const u32 start = (stage & 0x3ffff) / kChunkBytes + row * kStepChunks + 2 * crew.depth;
    return start | u64{1} << 16 | u64{1024 / kChunkBytes} << 32 | u64{1} << 62;
  }

  /// Keeps the compiler from moving any use of the sums across this point.
  CUPOLA_DEVICE void pin_sums() {
#pragma unroll
    for (Accumulator& c : sums[0]) {
      asm volatile(""
                   : "+f"(c.at[0][0]), "+f"(c.at[0][1]), "+f"(c.at[1][0]),
                     "+f"(c.at[1][1])::"memory");
    }
  }
};

}  // namespace product
