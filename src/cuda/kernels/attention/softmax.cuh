#pragma once

// The softmax of the tensor-core forms, on a warp's accumulators. To the Config of
// attention/common.cuh it adds:
//
//   kLateScale   positive, and multiplies the scores after the mask. As part of the exponent that
//                costs nothing, so the host moves the whole scale there whenever it can.
//   kMaskRun,    2 if the elements of the mask, or of the bias, are narrow and lie in aligned
//   kBiasRun     pairs, and otherwise 1
//
// A row's peak only has to keep its weights in range. So it stays while the scores are a little
// above it, and most tiles need neither an exchange between lanes nor a rescaling of the sums.

#include "attention/common.cuh"
#include "core/approximate.cuh"
#include "mma/atoms.cuh"

namespace attention {

/// For kRowTiles accumulators one below the other. A lane's row r is at[r % 2] of number r / 2.
template <class Config, int kRowTiles>
class Weigher {
  using Index = typename Config::Index;
  static constexpr f32 kToExponent = Config::kLateScale * 1.4426950408889634;
  /// In the exponent: how far a score may be above the peak, and how large a peak may be for the
  /// rounding of its product with kToExponent not to matter.
  static constexpr f32 kHeadroom = 8, kLargestPeak = 1024;
  /// Of a lane's weights in one row of a tile. Each then fits float16, and within the headroom they
  /// cannot reach it.
  static constexpr f32 kLargestTotal = 0x1p15;

  struct Math {
    static CUPOLA_DEVICE f32 exponential(f32 x) { return approximate_exp2(x * kToExponent); }
    static CUPOLA_DEVICE f32 reciprocal(f32 x) { return approximate_reciprocal(x); }
  };

 public:
  static constexpr int kRows = 2 * kRowTiles;
  using Row = Softmax<f32, 4, Math>;
  template <int kTiles>
  using Strip = Accumulator[kRowTiles][kTiles];

  Row rows[kRows];

  /// Begins a Work, whose row `top` is the strips' first.
  CUPOLA_DEVICE void start(const Work<Config>& work, int top) {
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      scorers_[r] = work.start_scorer(top + row(r), fragment_column() / 2);
  }

  /// Element i of this lane's row r. It lies row(r) and column(i) from the strip's corner.
  template <int kTiles>
  static CUPOLA_DEVICE f32& element(Strip<kTiles>& strip, int r, int i) {
    return strip[r / 2][i / 2].at[r % 2][i % 2];
  }
  static CUPOLA_DEVICE int row(int r) { return fragment_row() + 8 * r; }
  static CUPOLA_DEVICE int column(int i) { return fragment_column() + spacing(i); }

  /// A lane's elements of the mask or the bias for a strip of scores, if the operand `kExists`.
  template <int kTiles, class T, bool kExists, bool kVaries, int kRun>
  class MaskFragment {
   public:
    CUPOLA_DEVICE MaskFragment(const Work<Config>& work, const Mask<T>& mask, int top, Index key,
                               int left) {
#pragma unroll
      for (int r = 0; r < (kExists ? kHeldRows : 0); ++r) {
#pragma unroll
        for (int i = 0; i < 2 * kTiles; i += kRun) {
          words_[r][i / kRun] =
              work.template load_mask<Word>(mask, top + row(r), key, left + spacing(i));
        }
      }
    }

    CUPOLA_DEVICE T at(int r, int i) const {
      const Word word = words_[r % kHeldRows][i / kRun];
      if constexpr (kRun == 1) {
        return word;
      } else if constexpr (is_half<T>) {
        return T{static_cast<u16>(word >> i % 2 * 16)};
      } else {
        return (word & 0xff << i % 2 * 8) != 0;
      }
    }

   private:
    static constexpr int kHeldRows = kVaries ? kRows : 1;
    /// A run of narrow elements stays in one register until it is needed.
    using Word = Choose<kRun == 1, T, Choose<sizeof(T) == 1, u16, u32>>;

    Word words_[kHeldRows][2 * kTiles / kRun];
  };

  /// What a strip of scores needs of the mask and the bias. Making one starts the loads, so that
  /// the product can hide them. The strip's corner is at the work's row `top`, and at key `left` of
  /// the tile that starts at `key`.
  template <int kTiles>
  class Stencil {
   public:
    CUPOLA_DEVICE Stencil(const Weigher& weigher, const Work<Config>& work, int top, Index key,
                          int left = 0)
        : work_(work),
          key_(key),
          top_(top),
          left_(left + column(0)),
          mask_(work, work.arguments.mask, top, key, left_),
          bias_(work, work.arguments.bias, top, key, left_) {
      if constexpr (kHasScorer<Config>) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          scorers_[r] = weigher.scorers_[r];
          scorers_[r].strip = quotient<Index>(key + left, kTiles * kMmaColumns);
          scorers_[r].load();
        }
      }
    }

    /// Scales and masks the scores, and rules out the keys that a row may not see.
    CUPOLA_DEVICE void apply(Strip<kTiles>& scores) const {
      if (Config::kMasked ||
          (Config::kHidesFuture && key_ + Config::kKeys > work_.query_of(top_))) {
        score<true>(scores);
      } else if (Config::kBiased || work_.template scale<f32>() != 1) {
        score<false>(scores);
      }
      if (work_.sees_all(top_, key_)) return;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int seen = work_.keys_seen(top_ + row(r), key_) - left_;
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          if (spacing(i) >= seen) element(scores, r, i) = minus_infinity();
        }
      }
    }

   private:
    static constexpr bool kReadsBias = Config::kBiased && !kHasScorer<Config>;

    template <bool kMayHide>
    CUPOLA_DEVICE void score(Strip<kTiles>& scores) const {
#pragma unroll
      for (int step = 0; step < kTiles; ++step) {
        f32 computed[kRows][2];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          if constexpr (kHasScorer<Config>)
            scorers_[r].finish(step, &element(scores, r, 2 * step), computed[r]);
        }
#pragma unroll
        for (int i = 2 * step; i < 2 * step + 2; ++i) {
#pragma unroll
          for (int r = 0; r < kRows; ++r) {
            const f32 bias = kHasScorer<Config> ? computed[r][i % 2]
                             : kReadsBias       ? to_bias<f32>(bias_.at(r, i))
                                                : 0;
            element(scores, r, i) =
                work_.score(element(scores, r, i), bias, kMayHide && is_hidden(r, i));
          }
        }
      }
    }

    CUPOLA_DEVICE bool is_hidden(int r, int i) const {
      if (Config::kMasked) return !mask_.at(r, i);
      return spacing(i) >= work_.keys_so_far(top_ + row(r), key_) - left_;
    }

    const Work<Config>& work_;
    const Index key_;
    const int top_, left_;
    const MaskFragment<kTiles, bool, Config::kMasked, Config::kMaskVaries, Config::kMaskRun> mask_;
    const MaskFragment<kTiles, typename Config::Bias, kReadsBias, Config::kBiasVaries,
                       Config::kBiasRun>
        bias_;
    typename Config::Scorer scorers_[kRows];
  };

  /// Turns a tile's scores into weights. The sums of earlier tiles then need rescale().
  template <int kTiles>
  CUPOLA_DEVICE void weigh(Strip<kTiles>& scores, bool is_first) {
    f32 largest[kRows], offsets[kRows];
    bool is_in_range = true;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      f32 even = element(scores, r, 0), odd = element(scores, r, 1);
#pragma unroll
      for (int i = 2; i < 2 * kTiles; i += 2) {
        even = fmax(even, element(scores, r, i));
        odd = fmax(odd, element(scores, r, i + 1));
      }
      largest[r] = fmax(even, odd);
      offsets[r] = -kToExponent * rows[r].peak;
      is_in_range &= fma(largest[r], kToExponent, offsets[r]) <= kHeadroom;
      is_in_range &= fabs(offsets[r]) <= kLargestPeak;
    }
    has_risen_ = is_first || !__all_sync(~0u, is_in_range);
    is_rising_ = has_risen_ && !is_first;
    if (has_risen_) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        factors_[r] = rows[r].raise_peak(largest[r]);
        offsets[r] = -0.f;
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) element(scores, r, i) -= rows[r].origin();
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        f32& score = element(scores, r, i);
        score = approximate_exp2(fma(score, kToExponent, offsets[r]));
        rows[r].total += score;
      }
    }
  }

  /// Gives a later tile's weights as fragments, with no search for its largest scores. False if a
  /// peak may have to rise, and the scores must then go to weigh(). One that rose in the last tile
  /// is likely to go on, as under a bias that grows along the keys.
  template <class Atom, int kTiles>
  CUPOLA_DEVICE bool weigh_by_old_peaks(const Accumulator (&scores)[kTiles],
                                        FragmentA (&weights)[kTiles / 2]) {
    static_assert(kRowTiles == 1);
    if (is_rising_) return false;
    f32 offsets[kRows], totals[kRows] = {-0.f, -0.f};
#pragma unroll
    for (int r = 0; r < kRows; ++r) offsets[r] = -kToExponent * rows[r].peak;
#pragma unroll
    for (int k = 0; k < kTiles / 2; ++k) {
      Accumulator pair[2];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int r = i / 2 % 2;
        totals[r] += pair[i / 4].at[r][i % 2] =
            approximate_exp2(fma(scores[2 * k + i / 4].at[r][i % 2], kToExponent, offsets[r]));
      }
      weights[k] = to_fragment<Atom>(pair);
    }
    bool is_in_range = true;
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      is_in_range &= (totals[r] <= kLargestTotal) & (fabs(offsets[r]) <= kLargestPeak);
    if (!__all_sync(~0u, is_in_range)) return false;
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r].total += totals[r];
    return true;
  }

  /// As weigh(), for weights that are rounded, once the rows have seen all the keys and summed
  /// their lanes. The weights are counted in steps.
  template <int kTiles>
  CUPOLA_DEVICE void count_steps(Strip<kTiles>& scores) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const f32 normaliser = rows[r].normaliser(true);
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        element(scores, r, i) = rows[r].template steps<Config>(element(scores, r, i), normaliser);
      }
    }
  }

  /// Brings sums to the scale of the latest weights.
  template <int kTiles>
  CUPOLA_DEVICE void rescale(Strip<kTiles>& sums) const {
    if (!has_risen_) return;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) element(sums, r, i) *= factors_[r];
    }
  }

  /// Gives the factors that turn the rows' sums into results, and starts afresh.
  CUPOLA_DEVICE Run<f32, kRows> end_rows(bool is_safe) {
    Run<f32, kRows> normalisers;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rows[r].sum_lanes();
      normalisers.at[r] = rows[r].normaliser(is_safe);
      rows[r] = {};
    }
    return normalisers;
  }

 private:
  static CUPOLA_DEVICE int spacing(int i) { return i / 2 * kMmaColumns + i % 2; }

  bool has_risen_, is_rising_;
  f32 factors_[kRows];
  typename Config::Scorer scorers_[kRows];
};

}  // namespace attention
