#pragma once

// A pool, or a convolution whose groups are too narrow for tensor cores, in one to three
// dimensions.
//
// A thread keeps a tile of sums in registers, and walks down the lines of the input that its
// windows cover. It reads each line once, straight through the L1 cache, and applies it to every
// row of the tile that it belongs to. Under a dilation the tile's pixels are as far apart as the
// taps, so that they still share what they read.

#include "core/window.cuh"
#include "image/pixels.cuh"

namespace stencil {

enum class Kind { convolution, add, max, argmax };

/// What an `argmax` has found so far. In the padding the position is negative.
template <class Value, class Index>
struct Peak {
  Value value;
  Index position;
};

/// Four weights. They are packed as [slab][z tap][step][y tap][piece][member], and the pieces of
/// a line hold [x tap][input][channel].
template <class Config>
using Piece = Run<Wide<typename Config::Element>, 4>;

template <class Config, class Input>
class Walk {
  using Index = typename Config::Index;
  using Value = Wide<typename Config::Element>;
  static constexpr bool kLocates = Config::kKind == Kind::argmax;
  using Sum = Choose<kLocates, Peak<Value, Index>, Value>;
  using Tile = ThreadTile<Config>;
  static constexpr Window kDeep = Config::kDeep, kDown = Config::kDown, kAlong = Config::kAlong;
  static constexpr int kRows = Tile::kRows, kColumns = Tile::kColumns, kChannels = Tile::kChannels;
  /// The tile's channels belong to kGroups groups. A step reads kInputs channels of each.
  static constexpr int kGroups = Config::kGroups, kInputs = Config::kInputs;
  static constexpr int kHeld = kGroups * kInputs, kSteps = Config::kGroupInputs / kInputs;
  static constexpr int kLines = (kRows - 1) * kDown.stride + kDown.taps;
  static constexpr int kTapWeights = kInputs * kChannels;
  static constexpr int kLinePieces = (kAlong.taps * kTapWeights + 3) / 4;

 public:
  Sum sums[kRows][kColumns][kChannels];

  CUPOLA_DEVICE Walk(const Input& input, const Pixel<Index>& sizes) : input_(input), sizes_(sizes) {
    CUPOLA_UNROLL for (auto& row : sums) {
      CUPOLA_UNROLL for (auto& pixel : row) {
        CUPOLA_UNROLL for (Sum& sum : pixel) sum = element(identity(), -1);
      }
    }
  }

  CUPOLA_DEVICE void run(const Tile& tile, const Piece<Config>* filter) {
    const Pixel<Index>& first = tile.first;
    const Index channel =
        quotient<Index>(first.channel, Config::kGroupOutputs) * Config::kGroupInputs;
#pragma unroll 1
    for (int pass = 0; pass < kDeep.taps * kSteps; ++pass) {
      const Index z = kDeep.first_read(first.z) + pass / kSteps * kDeep.dilation;
      if (!is_within(z, sizes_.z)) continue;
      const Index lines_before = (tile.slab * kDeep.taps * kSteps + pass) * kDown.taps;
      const Piece<Config>* weights =
          filter + lines_before * kLinePieces * Tile::kTeam + tile.member;
#pragma unroll(Config::kUnrolls ? kLines : 1)
      for (int line = 0; line < kLines; ++line) {
        const Pixel<Index> at{first.image, z, kDown.first_read(first.y) + line * kDown.dilation,
                              kAlong.first_read(first.x), channel + pass % kSteps * kInputs};
        // A branch would keep the loads of unrolled lines apart.
        if (line % kDown.stride >= kDown.taps || !(Config::kUnrolls || is_within(at.y, sizes_.y)))
          continue;
        constexpr int kAtOnce = Config::kTapsAtOnce, kRest = kAlong.taps % kAtOnce;
#pragma unroll 1
        for (int tap = 0; tap < kAlong.taps - kRest; tap += kAtOnce)
          take<kAtOnce>(at, line, tap, weights);
        if constexpr (kRest > 0) take<kRest>(at, line, kAlong.taps - kRest, weights);
      }
    }
  }

 private:
  static CUPOLA_DEVICE Value identity() {
    return Config::kKind == Kind::max || kLocates ? __uint_as_float(0xff800000) : 0;
  }

  static CUPOLA_DEVICE Sum element(Value value, Index position) {
    if constexpr (kLocates) {
      // Values that are computed on the way in tie as they would if stored.
      return {Input::kOnlyLoads ? value : op::cast<typename Config::Element>(value), position};
    } else {
      return value;
    }
  }

  /// `a` lies before `b`. That order settles ties, and which NaN is the last.
  static CUPOLA_DEVICE Sum combine(Sum a, Sum b) {
    if constexpr (kLocates) {
      const bool is_later = (b.value > a.value) | (b.value != b.value) | (a.position < 0);
      return {is_later ? b.value : a.value, is_later ? b.position : a.position};
    } else {
      return Config::kKind == Kind::max ? op::max(a, b) : a + b;
    }
  }

  /// Applies kTaps taps, from `first_tap` on, to the line that starts `at`.
  template <int kTaps>
  CUPOLA_DEVICE void take(Pixel<Index> at, int line, int first_tap, const Piece<Config>* weights) {
    Sum values[kHeld][(kColumns - 1) * kAlong.stride + kTaps];
    at.x += first_tap * kAlong.dilation;
    read(at, values);
    if constexpr (Config::kKind != Kind::convolution) {
      CUPOLA_UNROLL for (auto& channel : values) slide<kTaps>(channel);
    }
    CUPOLA_UNROLL for (int row = 0; row < kRows; ++row) {
      const int tap = line - row * kDown.stride;
      if (tap < 0 || tap >= kDown.taps) continue;
      if constexpr (Config::kKind == Kind::convolution) {
        const int piece = tap * kLinePieces + first_tap * kTapWeights / 4;
        multiply<kTaps>(values, weights + piece * Tile::kTeam, sums[row]);
      } else {
        CUPOLA_UNROLL for (int column = 0; column < kColumns; ++column) {
          CUPOLA_UNROLL for (int i = 0; i < kChannels; ++i) sums[row][column][i] =
              combine(sums[row][column][i], values[i][column * kAlong.stride]);
        }
      }
    }
  }

  /// The pixels from `at` on, a dilation apart. Runs along x start up to kSkew pixels earlier.
  template <int kSlots>
  CUPOLA_DEVICE void read(const Pixel<Index>& at, Sum (&values)[kHeld][kSlots]) const {
    constexpr int kInRun = Input::kAlongChannels ? 1 : Input::kWidth;
    constexpr int kSkew = (kInRun - kAlong.padding % kInRun) % kInRun;
    CUPOLA_UNROLL for (int slot = -kSkew; slot < kSlots; slot += kInRun) {
      const Index x = at.x + slot * kAlong.dilation;
      const bool is_inside = is_within(at.y, sizes_.y) & is_within(x, sizes_.x);
      const Index position = is_inside ? (at.z * sizes_.y + at.y) * sizes_.x + x : -kInRun;
      CUPOLA_UNROLL for (int held = 0; held < kHeld; held += Input::kWidth / kInRun) {
        Value run[Input::kWidth];
        read_or(identity(), input_, Pixel<Index>{at.image, at.z, at.y, x, at.channel + held},
                is_inside, run);
        CUPOLA_UNROLL for (int i = 0; i < Input::kWidth; ++i) {
          if constexpr (Input::kAlongChannels) {
            values[held + i][slot] = element(run[i], position);
          } else if (0 <= slot + i && slot + i < kSlots) {
            values[held][slot + i] = element(run[i], position + i);
          }
        }
      }
    }
  }

  template <int kTaps, class Values>
  static CUPOLA_DEVICE void multiply(const Values& values, const Piece<Config>* weights,
                                     Sum (&row)[kColumns][kChannels]) {
    Piece<Config> piece;
    CUPOLA_UNROLL for (int i = 0; i < kTaps * kTapWeights; ++i) {
      if (i % 4 == 0) piece = weights[i / 4 * Tile::kTeam];
      const int channel = i % kChannels, tap = i / kTapWeights;
      const int held = channel / (kChannels / kGroups) * kInputs + i / kChannels % kInputs;
      CUPOLA_UNROLL for (int column = 0; column < kColumns; ++column) row[column][channel] +=
          piece.at[i % 4] * values[held][column * kAlong.stride + tap];
    }
  }

  /// Leaves each window's result in place of its first value. Windows that all overlap are each a
  /// suffix of what precedes the last one, and a prefix of that one.
  template <int kTaps, int kSlots>
  static CUPOLA_DEVICE void slide(Sum (&values)[kSlots]) {
    constexpr int kLast = kSlots - kTaps;
    if constexpr (kLast < kTaps) {
      CUPOLA_UNROLL for (int i = kLast - 2; i >= 0; --i) values[i] =
          combine(values[i], values[i + 1]);
      CUPOLA_UNROLL for (int i = kLast + 1; i < kSlots; ++i) values[i] =
          combine(values[i - 1], values[i]);
      CUPOLA_UNROLL for (int i = 0; i < kLast; i += kAlong.stride) values[i] =
          combine(values[i], values[i + kTaps - 1]);
      values[kLast] = values[kSlots - 1];
    } else {
      CUPOLA_UNROLL for (int i = 0; i <= kLast; i += kAlong.stride) {
        CUPOLA_UNROLL for (int tap = 1; tap < kTaps; ++tap) values[i] =
            combine(values[i], values[i + tap]);
      }
    }
  }

  const Input& input_;
  const Pixel<Index> sizes_;
};

/// An `argmax` may have a second output, for the maxima themselves.
template <class Config, class Input, class Output, class... Maxima>
CUPOLA_DEVICE void run(const Pixel<typename Config::Index>& input_sizes,
                       const Pixel<typename Config::Index>& sizes, const Input& input,
                       const void* filter, const Output& output, const Maxima&... maxima) {
  const ThreadTile<Config> tile(sizes);
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!tile.exists()) return;
  Walk<Config, Input> walk(input, input_sizes);
  walk.run(tile, static_cast<const Piece<Config>*>(filter));
  const auto sum = [&](int row, int column, int channel) {
    return walk.sums[row][column][channel];
  };
  if constexpr (Config::kKind == Kind::argmax) {
    tile.store(output, [&](auto... at) {
      return i64(op::max<typename Config::Index>(sum(at...).position, -1));
    });
    (tile.store(maxima, [&](auto... at) { return sum(at...).value; }), ...);
  } else {
    tile.store(output, sum);
  }
}

}  // namespace stencil
