#pragma once

// Which tiles of keys a block reads. To the Config of attention/common.cuh it adds kSkips: whether
// to pass over those that the mask hides from all the block's rows, as it does the empty part of a
// cache. Shared then has `shown`, with a word for each warp.
//
// The blocks that split the keys take a tile each in turn, so they share any stretch of them
// evenly.
//
// It also adds kAhead: how many tiles to bring into the L2 cache before the wait for the previous
// kernel. That cache is coherent, so even tiles that an earlier kernel is writing may be asked for.

#include "attention/common.cuh"
#include "core/copy.cuh"

namespace attention {

template <class Config>
class KeyTiles {
  using Index = typename Config::Index;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kScanned = 32;  ///< The tiles whose masks are read together.

 public:
  /// Whether a block may get no tile though there are keys.
  static constexpr bool kMayBeNone = Config::kSkips || Config::kSplit > 1;

  /// The work must have kept to its range.
  CUPOLA_DEVICE KeyTiles(const Work<Config>& work, typename Config::Shared& shared)
      : work_(work), shared_(shared), end_(work.first_key + work.rank * kKeys) {}

  /// Before the wait for the previous kernel, which the mask too may yet come from. What is read of
  /// it here is only a guess, and stays out of the L1 cache.
  static CUPOLA_DEVICE void guess_first(const Work<Config>& work) {
    if (!kFetchesAhead || threadIdx.x >= kScanned) return;
    const Index key = (work.rank + Index(threadIdx.x) * work.arguments.split) * kKeys;
    bool is_shown = key < work.keys;
    if (Config::kSkips && is_shown) {
      const auto flag = [&](int offset) -> u8 {
        return work.template load_mask<volatile u8>(work.arguments.mask, 0, key, offset);
      };
      is_shown = (flag(0) | flag(work.keys_from(key) - 1)) != 0;
    }
    const int before = __popc(__ballot_sync(~0u, is_shown) & (1u << threadIdx.x) - 1);
    if (is_shown && before < Config::kAhead) fetch_ahead(work, key);
  }

  /// The next tile's first key, which is work.keys or more if there is none. The whole block must
  /// call this, after the wait for the previous kernel.
  CUPOLA_DEVICE Index next() {
    if constexpr (Config::kSkips) {
      for (; shown_ == 0; end_ += kScanned * stride()) {
        if (end_ >= work_.keys) return end_;
        shown_ = in_any_thread(scan());
      }
      const int tile = __ffs(shown_) - 1;
      shown_ &= shown_ - 1;
      return end_ - (kScanned - tile) * stride();
    } else {
      end_ += stride();
      return end_ - stride();
    }
  }

 private:
  static constexpr bool kFetchesAhead = Config::kAhead > 0 && CUPOLA_CAPABILITY >= 90;

  /// Only where a tile lies in one piece, as in a cache of [batch, head, token, head size].
  static CUPOLA_DEVICE void fetch_ahead(const Work<Config>& work, Index key) {
    const auto fetch = [&](const auto* tile, i64 token_stride, int width) {
      if (token_stride == width) prefetch_bytes(tile, work.keys_from(key) * width * sizeof(*tile));
    };
    fetch(work.key(key), work.arguments.key.token_stride, Config::kDepth);
    if constexpr (Config::kColumns >= Config::kWidth) {
      fetch(work.value(key), work.arguments.value.token_stride, Config::kWidth);
    }
  }

  CUPOLA_DEVICE int stride() const { return kKeys * static_cast<int>(work_.arguments.split); }

  /// Bit i says whether any row sees one of this thread's keys in tile i from end_ on.
  CUPOLA_DEVICE u32 scan() const {
    const Mask<bool>& mask = work_.arguments.mask;
    const int alike = mask.head_stride == 0 ? Config::kPacked : 1;
    const int rows = Config::kMaskVaries ? work_.rows + alike - 1 : 1;
    // Loads past the last key repeat it. Behind branches, each would wait for the one before.
    const int last = static_cast<int>(min(work_.keys - end_, Index{kScanned * stride()})) - 1;
    u32 shown = 0;
#pragma unroll 1
    for (int row = 0; row < rows; row += alike) {
#pragma unroll 1
      for (int offset = threadIdx.x; offset < kKeys; offset += Config::kThreads) {
        const auto* line = reinterpret_cast<const u8*>(work_.mask_at(mask, row, end_));
#pragma unroll
        for (int i = 0; i < kScanned; ++i) {
          shown |= u32{line[min(offset + i * stride(), last) * mask.key_stride] != 0} << i;
        }
      }
    }
    return shown & ~0u >> (kScanned - 1 - last / stride());
  }

  CUPOLA_DEVICE u32 in_any_thread(u32 bits) const {
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) bits |= __shfl_xor_sync(~0u, bits, lanes);
    if (threadIdx.x % 32 == 0) shared_.shown[threadIdx.x / 32] = bits;
    __syncthreads();
#pragma unroll
    for (const u32 warps : shared_.shown) bits |= warps;
    __syncthreads();
    return bits;
  }

  const Work<Config>& work_;
  typename Config::Shared& shared_;
  Index end_;      ///< The first key of the first tile that has been neither given out nor scanned.
  u32 shown_ = 0;  ///< Which tiles of the last scan are still to come.
};

}  // namespace attention
