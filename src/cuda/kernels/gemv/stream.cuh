#pragma once

// The main loop of a product of few rows. The weights are the instruction's left operand, so a
// block takes 16 of their rows, its *lines*, for each of its tiles. Its warps take the *pieces* of
// the depth in turn, each 128 bytes of every line. A warp has a ring of stages to itself, so no
// barrier holds up the stream. Config has:
//
//   Element, Index, Atom
//   Stored, kBits        the weights' type, and the bits of one: 16, 8 or 4
//   kDepth               whose weights are whole chunks
//   kRows                the most rows of the input that a block takes
//   kTiles, kWarps, kStages, kCluster
//   kReadsOnce           whether the weights should leave the L2 cache before anything else
//   kGroup               how many narrow weights share a scale. It divides a piece in whole chunks,
//                        or is whole pieces, or the whole depth.
//   kHasZeros,           narrow weights are (stored - zero) * scale + offset
//   kHasOffsets
//   Shared               has rings[kWarps][kStages][bytes], and by [line][group] those of scales,
//                        zeros and offsets that exist. A stage is the weights and then the input.

#include "core/pdl.cuh"
#include "core/scalar.cuh"
#include "gemv/unpack.cuh"
#include "mma/atoms.cuh"

namespace gemv {

constexpr int kPieceBytes = 128, kPieceChunks = kPieceBytes / kChunkBytes;

/// What follows from a Config.
template <class Config>
struct Sizes {
  static constexpr int kLines = Config::kTiles * kMmaRows, kThreads = 32 * Config::kWarps;
  static constexpr int kPiece = kPieceBytes * 8 / Config::kBits;  ///< In elements.
  static constexpr int kPieces = (Config::kDepth + kPiece - 1) / kPiece;
  static constexpr int kLineBytes = Config::kDepth * Config::kBits / 8;
  static constexpr int kGroups = Config::kDepth / Config::kGroup;
  /// After each row of the input in shared memory, so that a warp's reads cover the banks.
  static constexpr int kPadding = kChunkBytes * 16 / Config::kBits;
};

/// The parts of a group of narrow weights.
struct Group {
  f32 scale = 1, zero = 0, offset = 0;
};

template <class Config>
class Stream : Sizes<Config> {
  using Base = Sizes<Config>;
  using Base::kLines, Base::kPiece, Base::kPieces, Base::kLineBytes, Base::kGroups;
  using T = typename Config::Element;
  using Shared = typename Config::Shared;
  using Unpacker = gemv::Unpacker<T, typename Config::Stored, Config::kBits>;
  static constexpr int kTiles = Config::kTiles, kWarps = Config::kWarps, kStages = Config::kStages;
  static constexpr int kSteps = (kPieces + kWarps - 1) / kWarps, kPairs = Unpacker::kPairs;
  static constexpr int kRowTiles = (Config::kRows + kMmaColumns - 1) / kMmaColumns;
  static constexpr int kLinesACopy = 32 / kPieceChunks, kCopies = kLines / kLinesACopy;
  static constexpr int kSumsPitch = kLines + 4;
  static constexpr bool kIsNarrow = Config::kBits < 16;

  static_assert(sizeof(Shared::rings[0]) >= Config::kRows * kSumsPitch * sizeof(f32));

 public:
  /// locate(line) is where that line's weights start.
  template <class Locate>
  CUPOLA_DEVICE Stream(Shared& shared, const Locate& locate) : shared_(shared) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) lines_[i] = locate(copied_line(i)) + copied_byte(0);
  }

  /// Starts to fill the rings. If the lines are weights, it need not wait for the previous kernel.
  CUPOLA_DEVICE void prefill() const {
#pragma unroll
    for (int step = 0; step < kStages; ++step) {
      if (has(step)) fetch(step, step);
    }
  }

  /// A barrier must come between this and multiply().
  CUPOLA_DEVICE void set(int line, int group, const Group& parts) {
    shared_.scales[line][group] = parts.scale;
    if constexpr (Config::kHasZeros) shared_.zeros[line][group] = narrow<T>(parts.zero);
    if constexpr (Config::kHasOffsets) shared_.offsets[line][group] = parts.offset;
  }

  /// After the wait for the previous kernel. gemv/input.cuh has the kinds of input.
  template <class Input>
  CUPOLA_DEVICE void prefill(const Input& input) const {
#pragma unroll
    for (int step = 0; step < kStages; ++step) {
      if (has(step)) input.fetch(input_in(step), piece(step));
    }
    commit_copies();
  }

  /// Leaves each warp's sums for total(), after a barrier.
  template <class Input>
  CUPOLA_DEVICE void multiply(const Input& input, Trigger trigger) {
    wait_for_copies();
    __syncwarp();
    if constexpr (kSteps <= kStages) {
      trigger.reach(Trigger::kAfterLoad);
#pragma unroll(kIsNarrow ? 1 : kSteps)
      for (int step = 0; step < kSteps; ++step) {
        if (has(step)) multiply(input, step, step);
      }
    } else {
#pragma unroll 1
      for (int step = 0, stage = 0; has(step); ++step) {
        multiply(input, step, stage);
        __syncwarp();
        if (has(step + kStages)) {
          fetch(step + kStages, stage);
          input.fetch(input_in(stage), piece(step + kStages));
        } else {
          trigger.reach(Trigger::kAfterLoad);
        }
        commit_copies();
        stage = stage + 1 == kStages ? 0 : stage + 1;
        wait_for_copies<kStages - 1>();
        __syncwarp();
      }
    }
    trigger.reach(Trigger::kAfterMath);
    __syncwarp();
    share_sums();
  }

  /// Adds up the warps' sums, always in the same order.
  CUPOLA_DEVICE f32 total(int row, int line) const {
    f32 sum = sums_of(0)[row * kSumsPitch + line];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) sum += sums_of(warp)[row * kSumsPitch + line];
    return sum;
  }

 private:
  using Sums = Accumulator[kTiles][kRowTiles];

  static CUPOLA_DEVICE int warp() { return threadIdx.x / 32; }
  static CUPOLA_DEVICE int piece(int step) { return step * kWarps + warp(); }
  static CUPOLA_DEVICE bool has(int step) {
    return kPieces % kWarps == 0 ? step < kSteps : piece(step) < kPieces;
  }
  static CUPOLA_DEVICE int copied_line(int copy) {
    return copy * kLinesACopy + threadIdx.x % 32 / kPieceChunks;
  }
  static CUPOLA_DEVICE int copied_byte(int step) {
    return piece(step) * kPieceBytes + threadIdx.x % kPieceChunks * kChunkBytes;
  }
  /// Where a chunk lies in its line of a stage, so that eight lines cover the banks.
  static CUPOLA_DEVICE u32 swizzled(int line, int chunk) {
    return (chunk ^ line % kPieceChunks) * kChunkBytes;
  }

  CUPOLA_DEVICE u8* weights_in(int stage) const { return shared_.rings[warp()][stage]; }
  CUPOLA_DEVICE u8* input_in(int stage) const { return weights_in(stage) + kLines * kPieceBytes; }
  CUPOLA_DEVICE f32* sums_of(int warp) const { return reinterpret_cast<f32*>(shared_.rings[warp]); }

  CUPOLA_DEVICE void fetch(int step, int stage) const {
    const bool is_inside = kLineBytes % kPieceBytes == 0 || copied_byte(step) < kLineBytes;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const SharedAddress to = shared_address(weights_in(stage)) + copied_line(i) * kPieceBytes;
      const u32 swizzle = swizzled(copied_line(i), threadIdx.x % kPieceChunks);
      const u8* from = lines_[i] + step * (kWarps * kPieceBytes);
      if constexpr (Config::kReadsOnce) {
        copy_async_once(to, swizzle, from, is_inside);
      } else {
        copy_async(to + swizzle, from, is_inside);
      }
    }
  }

  /// Two chunks of each line at a time, which are kPairs instructions deep.
  template <class Input>
  CUPOLA_DEVICE void multiply(const Input& input, int step, int stage) {
    constexpr int kChunk = kPiece / kPieceChunks, kDeep = Config::Atom::kDepth;
    const int lane = threadIdx.x % 32;
    const SharedAddress own_line = shared_address(weights_in(stage)) + lane % 16 * kPieceBytes;
    Sums unscaled = {};
    Accumulator input_sums[kRowTiles] = {};
#pragma unroll
    for (int chunk = 0; chunk < kPieceChunks; chunk += 2) {
      u32 right[kRowTiles][2 * kPairs], left[kTiles][2][2 * kPairs];
#pragma unroll
      for (int n = 0; n < 2 * kRowTiles; ++n) {
        const T* row = input.row(input_in(stage), piece(step), n / 2 * kMmaColumns + lane / 4);
        const auto* runs = reinterpret_cast<const typename Unpacker::Pairs*>(row);
        const auto pairs = Unpacker::reorder(runs[(chunk + n % 2) * 4 + lane % 4]);
#pragma unroll
        for (int i = 0; i < kPairs; ++i) right[n / 2][n % 2 * kPairs + i] = pairs.at[i];
      }
#pragma unroll
      for (int m = 0; m < kTiles; ++m) {
        const Matrices words = load_matrices(own_line + m * kMmaRows * kPieceBytes +
                                             swizzled(lane, chunk + lane / 16));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          unpack(words.at[i], summed_line(m, i % 2), group(step, (chunk + i / 2) * kChunk),
                 &left[m][i % 2][i / 2 * kPairs]);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kPairs; i += 2) {
#pragma unroll
        for (int n = 0; n < kRowTiles; ++n) {
          const FragmentB b{right[n][i], right[n][i + 1]};
#pragma unroll
          for (int m = 0; m < kTiles; ++m) {
            const FragmentA a{left[m][0][i], left[m][1][i], left[m][0][i + 1], left[m][1][i + 1]};
            Config::Atom::mma(kIsNarrow ? &unscaled[m][n] : &sums_[m][n], a, b);
          }
          if constexpr (Config::kHasOffsets) {
            const u32 ones = narrow_pair<T>(1, 1);
            Config::Atom::mma(&input_sums[n], {ones, ones, ones, ones}, b);
          }
        }
        if constexpr (kIsNarrow) {
          const int end = chunk * kChunk + (i / 2 + 1) * kDeep;
          const bool ends_group = kGroups > 1 && end % Config::kGroup == 0;
          if (ends_group || end == kPiece) scale(unscaled, input_sums, group(step, end - 1));
        }
      }
    }
  }

  static CUPOLA_DEVICE int summed_line(int tile, int half) {
    return tile * kMmaRows + half * 8 + fragment_row();
  }
  /// Past the depth it is the last, and the input is zeros.
  static CUPOLA_DEVICE int group(int step, int element) {
    if constexpr (kGroups == 1) return 0;
    const int number = Config::kGroup > kPiece
                           ? quotient(piece(step), Config::kGroup / kPiece)
                           : piece(step) * (kPiece / Config::kGroup) + element / Config::kGroup;
    return Config::kDepth % kPiece == 0 ? number : min(number, kGroups - 1);
  }

  CUPOLA_DEVICE void unpack(u32 word, int line, int group, u32* to) const {
    const auto pairs = Unpacker::unpack(word);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      to[i] = pairs.at[i];
      if constexpr (Config::kHasZeros) {
        to[i] = Unpacker::subtract(to[i], shared_.zeros[line][group].bits * kBothHalves);
      }
    }
  }

  /// Moves a group's sums into the whole's. In float32, a scale is neither rounded nor underflows.
  CUPOLA_DEVICE void scale(Sums& unscaled, Accumulator (&input_sums)[kRowTiles], int group) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int line = summed_line(i / 2, i % 2);
#pragma unroll
      for (int j = 0; j < 2 * kRowTiles; ++j) {
        f32 &sum = sums_[i / 2][j / 2].at[i % 2][j % 2],
            &part = unscaled[i / 2][j / 2].at[i % 2][j % 2];
        sum = fma(part, shared_.scales[line][group], sum);
        if constexpr (Config::kHasOffsets) {
          sum = fma(input_sums[j / 2].at[0][j % 2], shared_.offsets[line][group], sum);
        }
        part = 0;
      }
    }
#pragma unroll
    for (Accumulator& each : input_sums) each = {};
  }

  /// They lie over the warp's ring.
  CUPOLA_DEVICE void share_sums() const {
#pragma unroll
    for (int j = 0; j < 2 * kRowTiles; ++j) {
      const int row = j / 2 * kMmaColumns + fragment_column() + j % 2;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        if (row >= Config::kRows) continue;
        sums_of(warp())[row * kSumsPitch + summed_line(i / 2, i % 2)] =
            sums_[i / 2][j / 2].at[i % 2][j % 2];
      }
    }
  }

  Shared& shared_;
  const u8* lines_[kCopies];
  Sums sums_ = {};
};

}  // namespace gemv
