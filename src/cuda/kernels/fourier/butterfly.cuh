#pragma once

// Complex numbers, and short Fourier transforms in a thread's registers.

#include "core/types.cuh"

namespace fourier {

template <class F>
struct alignas(2 * sizeof(F)) Complex {
  F re, im;

  CUPOLA_DEVICE Complex operator+(Complex b) const { return {re + b.re, im + b.im}; }
  CUPOLA_DEVICE Complex operator-(Complex b) const { return {re - b.re, im - b.im}; }
  CUPOLA_DEVICE Complex operator*(F b) const { return {re * b, im * b}; }
  CUPOLA_DEVICE Complex operator*(Complex b) const {
    return {re * b.re - im * b.im, re * b.im + im * b.re};
  }
  CUPOLA_DEVICE Complex conjugate() const { return {re, -im}; }
  /// Times i, or with a negative `sign` times -i.
  CUPOLA_DEVICE Complex quarter_turn(int sign) const {
    return sign > 0 ? Complex{-im, re} : Complex{im, -re};
  }
};

/// exp(2 pi i k / n)
template <class F>
CUPOLA_DEVICE Complex<F> root_of_unity(int k, int n) {
  Complex<F> root;
  if constexpr (is_same<F, f32>) {
    sincospif(k * (F(2) / n), &root.im, &root.re);
  } else {
    sincospi(k * (F(2) / n), &root.im, &root.re);
  }
  return root;
}

/// The same for every k, at compile time.
template <int N>
struct Roots {
  f64 cosine[N] = {}, sine[N] = {};

  __device__ constexpr Roots() {
    for (int k = 0; k < N; ++k) {
      const f64 angle = 6.283185307179586477 * (2 * k > N ? k - N : k) / N;
      f64 term = 1;
      for (int power = 0; power < 32; term *= angle / ++power) {
        (power % 2 == 0 ? cosine : sine)[k] += power % 4 < 2 ? term : -term;
      }
    }
  }
};

/// The factor that a length is split by first: itself if it is prime.
__device__ constexpr int first_factor(int n) {
  int factor = n > 4 && n % 4 == 0 ? 4 : 2;
  while (n % factor != 0) ++factor;
  return factor;
}

/// x[k] becomes the sum of x[j] exp(kSign 2 pi i j k / N).
template <int kSign, int N, class F>
CUPOLA_DEVICE void butterfly(Complex<F> (&x)[N]) {
  constexpr Roots<N> kRoots;
  constexpr int kFirst = first_factor(N), kSecond = N / kFirst;
  if constexpr (N == 2) {
    const Complex<F> difference = x[0] - x[1];
    x[0] = x[0] + x[1], x[1] = difference;
  } else if constexpr (kSecond == 1) {
    // Terms j and N - j have one cosine and opposite sines, and so have results k and N - k.
    Complex<F> sums[N / 2 + 1], differences[N / 2 + 1];
    sums[0] = x[0];
#pragma unroll
    for (int j = 1; j <= N / 2; ++j) {
      sums[j] = x[j] + x[N - j], differences[j] = x[j] - x[N - j];
      x[0] = x[0] + sums[j];
    }
#pragma unroll
    for (int k = 1; k <= N / 2; ++k) {
      Complex<F> even = sums[0], odd = differences[1] * F(kRoots.sine[k]);
#pragma unroll
      for (int j = 1; j <= N / 2; ++j) {
        even = even + sums[j] * F(kRoots.cosine[j * k % N]);
        if (j > 1) odd = odd + differences[j] * F(kRoots.sine[j * k % N]);
      }
      x[k] = even + odd.quarter_turn(kSign), x[N - k] = even - odd.quarter_turn(kSign);
    }
  } else {
    Complex<F> halfway[kFirst][kSecond];
#pragma unroll
    for (int j = 0; j < kSecond; ++j) {
      Complex<F> part[kFirst];
#pragma unroll
      for (int i = 0; i < kFirst; ++i) part[i] = x[i * kSecond + j];
      butterfly<kSign>(part);
#pragma unroll
      for (int k = 0; k < kFirst; ++k) {
        const Complex<F> twiddle{F(kRoots.cosine[j * k]), F(kSign * kRoots.sine[j * k])};
        halfway[k][j] = j * k == 0       ? part[k]
                        : 4 * j * k == N ? part[k].quarter_turn(kSign)
                                         : part[k] * twiddle;
      }
    }
#pragma unroll
    for (int k = 0; k < kFirst; ++k) {
      butterfly<kSign>(halfway[k]);
#pragma unroll
      for (int i = 0; i < kSecond; ++i) x[i * kFirst + k] = halfway[k][i];
    }
  }
}

}  // namespace fourier
