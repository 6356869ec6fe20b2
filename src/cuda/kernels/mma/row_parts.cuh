#pragma once

// How the moments of rows get from the product that stores those to the product that normalises
// them. The first has a few columns of a row in each tile, so it leaves the moments of each such
// part, about the part's own mean. The second merges them in a fixed order.

#include "core/lanes.cuh"
#include "core/scalar.cuh"

/// A row's sum, and its sum of squares about the mean. Unless it is centred, the mean is zero.
struct RowMoments {
  f32 sum, squares;
};

/// They lie as [parts, rows].
template <int kPartCount, int kPartColumns, bool kIsCentred>
struct RowParts {
  static constexpr int kParts = kPartCount, kColumns = kPartColumns;
  static constexpr bool kCentred = kIsCentred;
  /// The squares, and if centred the sum.
  using Part = Run<f32, kCentred ? 2 : 1>;

  f32* floats;
  i64 rows;

  CUPOLA_DEVICE Part& at(u32 part, i64 row) const {
    return reinterpret_cast<Part*>(floats)[part * rows + row];
  }
};

/// In place of a product's Norm: there is none before it, and none after it.
struct NoNorm {};
/// Likewise: the norm comes after it, and wants the parts of its first result measured.
template <class Parts>
struct LaterNorm : Parts {
  static constexpr bool kIsLater = true;
};
template <class Norm>
constexpr bool kMeasures = requires { Norm::kIsLater; };

/// The moments of one part, whose values kLanes adjacent lanes hold. The whole warp must call
/// start() and store().
template <class Parts, int kLanes>
class PartMeasure {
 public:
  /// Measured from one of the values, the squares cannot cancel however large the mean is.
  CUPOLA_DEVICE void start(f32 first_value) {
    if constexpr (Parts::kCentred) origin_ = __shfl_sync(~0u, first_value, 0, kLanes);
    sum_ = squares_ = 0;
  }

  CUPOLA_DEVICE void add(f32 value) {
    if constexpr (Parts::kCentred) value -= origin_, sum_ += value;
    squares_ = fmaf(value, value, squares_);
  }

  CUPOLA_DEVICE void store(const Parts& parts, u32 part, i64 row, bool is_inside) const {
    typename Parts::Part moments{sum_of_lanes<kLanes>(squares_)};
    if constexpr (Parts::kCentred) {
      const f32 sum = sum_of_lanes<kLanes>(sum_);
      moments = {op::max(moments.at[0] - sum * (sum * (1.f / Parts::kColumns)), 0.f),
                 sum + Parts::kColumns * origin_};
    }
    if (is_inside && threadIdx.x % kLanes == 0) parts.at(part, row) = moments;
  }

 private:
  f32 origin_, sum_, squares_;
};

/// The moments of one row, whose parts kLanes adjacent lanes load. The whole warp must merge.
template <class Parts, int kLanes>
class PartMerge {
 public:
  CUPOLA_DEVICE void load(const Parts& parts, i64 row) {
    CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) held_[i] =
        parts.at(has(i) ? i * kLanes + threadIdx.x % kLanes : 0, row);
  }

  CUPOLA_DEVICE RowMoments merge() const {
    f32 sum = 0, squares = 0;
    CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) squares += has(i) ? held_[i].at[0] : 0;
    if constexpr (Parts::kCentred) {
      CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) sum += has(i) ? held_[i].at[1] : 0;
      sum = sum_of_lanes<kLanes>(sum);
      CUPOLA_UNROLL for (int i = 0; i < kEach; ++i) {
        const f32 excess = has(i) ? held_[i].at[1] - sum * (1.f / Parts::kParts) : 0;
        squares = fmaf(excess * (1.f / Parts::kColumns), excess, squares);
      }
    }
    return {sum, sum_of_lanes<kLanes>(squares)};
  }

 private:
  static constexpr int kEach = (Parts::kParts + kLanes - 1) / kLanes;

  static CUPOLA_DEVICE bool has(int i) {
    return (i + 1) * kLanes <= Parts::kParts || i * kLanes + threadIdx.x % kLanes < Parts::kParts;
  }

  typename Parts::Part held_[kEach];
};
