#pragma once

// A lane's part of one line of the filter's input, for two channels: its own kLanePixels, and then
// those of its neighbours that its outputs read. It holds floats or bytes, and offers:
//
//   set(x, pair, is_padding)    takes an own pixel as floats. They come in order.
//   read(x, from, is_padding)   the same, from shared memory
//   borrow()                    gets the neighbours' pixels
//   filter(x, taps, sums)       adds one line of the filter, Config::kLineTaps words, to output x

#include "core/scalar.cuh"
#include "core/window.cuh"

namespace depthwise {

template <class Config>
constexpr int kLinePixels =
    Config::kAlong.reach(Config::kLanePixels / Config::kAlong.stride) > Config::kLanePixels
        ? Config::kAlong.reach(Config::kLanePixels / Config::kAlong.stride)
        : Config::kLanePixels;

template <class Config>
class FloatLine {
  static constexpr Window kAlong = Config::kAlong;
  static constexpr int kOwn = Config::kLanePixels;

 public:
  using Sum = f32;

  /// Floats have no zero point.
  CUPOLA_DEVICE explicit FloatLine(u8) {}

  CUPOLA_DEVICE void set(int x, const f32 (&pair)[2], bool is_padding) {
    CUPOLA_UNROLL for (int i = 0; i < 2; ++i) at_[x][i] = is_padding ? 0 : pair[i];
  }

  template <class T>
  CUPOLA_DEVICE void read(int x, const T* from, bool is_padding) {
    const auto pair = load_run<2>(from);
    set(x, {widen(pair.at[0]), widen(pair.at[1])}, is_padding);
  }

  CUPOLA_DEVICE void borrow() {
    CUPOLA_UNROLL for (int x = kOwn; x < kLinePixels<Config>; ++x) {
      CUPOLA_UNROLL for (int i = 0; i < 2; ++i) at_[x][i] =
          __shfl_down_sync(~0u, at_[x % kOwn][i], x / kOwn);
    }
  }

  CUPOLA_DEVICE void filter(int x, const Run<f32, 2>* taps, f32 (&sums)[2]) const {
    CUPOLA_UNROLL for (int i = 0; i < 2; ++i) {
      CUPOLA_UNROLL for (int tap = 0; tap < kAlong.taps; ++tap) sums[i] =
          fmaf(at_[x * kAlong.stride + tap * kAlong.dilation][i], taps[tap].at[i], sums[i]);
    }
  }

 private:
  f32 at_[kLinePixels<Config>][2];
};

/// A word holds both channels of two pixels. One dp4a takes a channel of the four pixels from an
/// even one on. So a line of the filter comes as it is, dilated, and for an odd stride once more,
/// moved on by a pixel.
template <class Config>
class ByteLine {
  static constexpr Window kAlong = Config::kAlong;
  static constexpr int kOwn = Config::kLanePixels / 2, kWords = (kLinePixels<Config> + 1) / 2;
  static constexpr int kFours = Config::kLineTaps / (1 + kAlong.stride % 2);

 public:
  using Sum = i32;

  CUPOLA_DEVICE explicit ByteLine(u8 zero_point) : zero_points_(zero_point * 0x01010101u) {}

  /// This quantises them.
  CUPOLA_DEVICE void set(int x, const f32 (&pair)[2], bool is_padding) {
    if (x % 2 == 0) {
      even_[0] = pair[0], even_[1] = pair[1];
    } else {
      store_quantized<4>(reinterpret_cast<typename Config::Expanded*>(&words_[x / 2]),
                         {even_[0], even_[1], pair[0], pair[1]});
    }
    pad(x, is_padding);
  }

  /// Config::kCentred bytes lack their zero point, which wraps as it is added.
  CUPOLA_DEVICE void read(int x, const void* from, bool is_padding) {
    constexpr u32 kSigns = 0x80808080;
    const u32 pair = *static_cast<const u16*>(from);
    u32& word = words_[x / 2];
    word = x % 2 == 0 ? pair : __byte_perm(word, pair, 0x5410);
    if (Config::kCentred && x % 2 == 1)
      word = ((word & ~kSigns) + (zero_points_ & ~kSigns)) ^ ((word ^ zero_points_) & kSigns);
    pad(x, is_padding);
  }

  CUPOLA_DEVICE void borrow() {
    CUPOLA_UNROLL for (int i = kOwn; i < kWords; ++i) words_[i] =
        __shfl_down_sync(~0u, words_[i % kOwn], i / kOwn);
  }

  CUPOLA_DEVICE void filter(int x, const Run<i32, 2>* taps, i32 (&sums)[2]) const {
    const int phase = x * kAlong.stride % 2;
    CUPOLA_UNROLL for (int four = 0; four < kFours; ++four) {
      if (!has_tap(4 * four - phase)) continue;
      const int word = x * kAlong.stride / 2 + 2 * four;
      const u32 low = words_[word], high = words_[op::min(word + 1, kWords - 1)];
      CUPOLA_UNROLL for (int i = 0; i < 2; ++i) add_products(
          sums[i], __byte_perm(low, high, 0x6420 + i * 0x1111), taps[phase * kFours + four].at[i]);
    }
  }

 private:
  /// Whether one lies among the four places of a window from `first` on.
  static CUPOLA_DEVICE bool has_tap(int first) {
    const int next = (op::max(first, 0) + kAlong.dilation - 1) / kAlong.dilation;
    return next < kAlong.taps && next * kAlong.dilation < first + 4;
  }

  static CUPOLA_DEVICE void add_products(i32& sum, u32 pixels, i32 taps) {
    if constexpr (is_same<typename Config::Expanded, u8>) {
      asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pixels), "r"(taps));
    } else {
      asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(pixels), "r"(taps));
    }
  }

  /// A word is padded once it has both its pixels.
  CUPOLA_DEVICE void pad(int x, bool is_padding) {
    const u32 half = is_padding ? 0xffffu << x % 2 * 16 : 0;
    padded_ = x % 2 == 0 ? half : padded_ | half;
    if (x % 2 == 1) words_[x / 2] = (words_[x / 2] & ~padded_) | (zero_points_ & padded_);
  }

  const u32 zero_points_;
  u32 words_[kWords], padded_;
  f32 even_[2];
};

}  // namespace depthwise
