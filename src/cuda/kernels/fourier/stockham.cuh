#pragma once

// Fourier transforms along one axis. A block reads kLines lines into shared memory, transforms them
// there by Stockham's algorithm, with a pass for each radix, and writes them out.
//
// Lines come from `input(line, point, parts)` and go to `output(line, point, parts)`, which have
// the scalar work around the transform. A point is a complex number. A real line of even length is
// transformed as half as many points, each of two numbers. One of odd length has a number a point.

#include "core/copy.cuh"
#include "core/pdl.cuh"
#include "fourier/butterfly.cuh"

namespace fourier {

enum class Transform { forward, inverse, from_real, to_real };

template <class Config>
class Lines {
  using F = typename Config::Element;
  using Index = typename Config::Index;
  using Number = Complex<F>;
  static constexpr Transform kTransform = Config::kTransform;
  static constexpr bool kFromReal = kTransform == Transform::from_real;
  static constexpr bool kToReal = kTransform == Transform::to_real;
  static constexpr int kSign = kTransform == Transform::forward || kFromReal ? -1 : 1;
  static constexpr int kLength = Config::kLength, kPoints = Config::kPoints;
  static constexpr int kLines = Config::kLines, kThreads = Config::kThreads;
  static constexpr bool kIsHalved = kPoints < kLength;

 public:
  template <int... kRadices, class Input, class Output>
  CUPOLA_DEVICE void run(Index lines, const Input& input, const Output& output) const {
    const Index first = Index(blockIdx.x) * kLines;
    wait_for_previous_kernel();
    read(first, lines, input);
    let_next_kernel_start();
    if constexpr (kToReal && kIsHalved) untangle();
    if constexpr (sizeof...(kRadices) > 0) pass<1, kRadices...>();
    if constexpr (kFromReal && kIsHalved) untangle();
    write(first, lines, output);
  }

 private:
  /// A gap after every 16 points spreads a radix's stride over the banks.
  template <int kStride = 1>
  CUPOLA_DEVICE Number& at(u32 line, u32 point, u32 strides = 0) const {
    Number* points = shared_.lines[line];
    if constexpr (kStride % 16 == 0) {
      return (points + point + point / 16)[strides * (kStride + kStride / 16)];
    } else {
      point += strides * kStride;
      return points[point + point / 16];
    }
  }

  /// How many of the first kCount points of the lines a thread has at most.
  template <int kCount>
  static constexpr int kShare = (kLines * kCount + kThreads - 1) / kThreads;

  /// Calls `visit(i, line, point)` for each. Neighbouring threads have the same point of
  /// neighbouring lines if kIsAcross, and otherwise neighbouring points.
  template <int kCount, bool kIsAcross = false, class Visit>
  static CUPOLA_DEVICE void for_share(Visit visit) {
#pragma unroll
    for (int i = 0; i < kShare<kCount>; ++i) {
      const u32 n = i * kThreads + threadIdx.x;
      if ((i + 1) * kThreads > kLines * kCount && n >= kLines * kCount) break;
      visit(i, kIsAcross ? n % kLines : n / kCount, kIsAcross ? n / kLines : n % kCount);
    }
  }

  template <class Input>
  CUPOLA_DEVICE void read(Index first, Index lines, const Input& input) const {
    constexpr int kCount = kToReal ? kLength / 2 + 1 : kPoints;
    F parts[kShare<kCount>][2] = {};
    for_share<kCount, Config::kReadsAcross>([&](int i, u32 line, u32 point) {
      input(min(first + Index(line), lines - 1), point, parts[i]);
    });
    for_share<kCount, Config::kReadsAcross>([&](int i, u32 line, u32 point) {
      Number x{parts[i][0], parts[i][1]};
      if constexpr (kToReal && !kIsHalved) {
        if (point == 0) x.im = 0;
        if (point > 0) at(line, kLength - point) = x.conjugate();
      }
      at(line, point) = x;
    });
    __syncthreads();
  }

  /// Joins transforms of kDone points into those of kDone * kRadix.
  template <int kDone, int kRadix, int... kLater>
  CUPOLA_DEVICE void pass() const {
    constexpr int kCount = kPoints / kRadix;
    Number x[kShare<kCount>][kRadix];
    for_share<kCount>([&](int i, u32 line, u32 j) {
#pragma unroll
      for (int k = 0; k < kRadix; ++k) x[i][k] = at<kCount>(line, j, k);
      if constexpr (kDone > 1)
        twiddle(x[i], root_of_unity<F>(kSign * int(j % kDone), kDone * kRadix));
      butterfly<kSign>(x[i]);
    });
    if constexpr (sizeof...(kLater) > 0) __syncthreads();  // The last pass writes where it read.
    for_share<kCount>([&](int i, u32 line, u32 j) {
#pragma unroll
      for (int k = 0; k < kRadix; ++k) {
        at<kDone>(line, j / kDone * kDone * kRadix + j % kDone, k) = x[i][k];
      }
    });
    __syncthreads();
    if constexpr (sizeof...(kLater) > 0) pass<kDone * kRadix, kLater...>();
  }

  /// Multiplies x[k] by the root's k-th power. Few products lead to each, so few roundings do.
  template <int N>
  static CUPOLA_DEVICE void twiddle(Number (&x)[N], Number root) {
    Number powers[N];
    powers[1] = root;
#pragma unroll
    for (int k = 1; k < N; ++k) {
      if (k > 1) powers[k] = k > 4 ? powers[k - 4] * powers[4] : powers[k / 2] * powers[k - k / 2];
      x[k] = x[k] * powers[k];
    }
  }

  /// Between the spectrum of a real line, and that of its pairs taken as complex numbers.
  CUPOLA_DEVICE void untangle() const {
    for_share<kPoints / 2 + 1>([&](int, u32 line, u32 k) {
      Number &low = at(line, k), &high = at(line, kPoints - k);
      const Number a = low;
      if (k > 0) {
        const Number b = high.conjugate();
        const Number turned =
            ((a - b) * root_of_unity<F>(kSign * int(k), kLength)).quarter_turn(kSign);
        const F scale = kFromReal ? 0.5 : 1;
        low = (a + b + turned) * scale, high = (a + b - turned).conjugate() * scale;
      } else if constexpr (kFromReal) {
        low = {a.re + a.im, 0}, high = {a.re - a.im, 0};
      } else {
        low = {a.re + high.re, a.re - high.re};
      }
    });
    __syncthreads();
  }

  template <class Output>
  CUPOLA_DEVICE void write(Index first, Index lines, const Output& output) const {
    constexpr int kCount = kFromReal ? kLength / 2 + 1 : kPoints;
    for_share<kCount, Config::kWritesAcross>([&](int, u32 line, u32 point) {
      const Number x = at(line, point);
      F parts[2] = {x.re, kFromReal && !kIsHalved && point == 0 ? 0 : x.im};
      if (first + Index(line) < lines) output(first + Index(line), point, parts);
    });
  }

  typename Config::Shared& shared_ = dynamic_shared<typename Config::Shared>();
};

}  // namespace fourier
