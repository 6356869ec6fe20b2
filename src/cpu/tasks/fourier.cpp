#include "ir/fourier.h"

#include <bit>
#include <complex>
#include <numbers>
#include <unsupported/Eigen/FFT>

#include "base/check.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

using Complex = std::complex<double>;
using Line = std::vector<Complex>;

/// Forward transforms of one length. Eigen's takes time in proportion to the length's prime
/// factors, so if one is large, Bluestein's algorithm makes a convolution of the transform.
class LineTransform {
 public:
  explicit LineTransform(int64_t length) {
    int64_t rough = length;
    for (int64_t factor = 2; factor <= kLargestFactor; ++factor) {
      while (rough % factor == 0) rough /= factor;
    }
    if (rough == 1) return;
    filter_.resize(std::bit_ceil<uint64_t>(2 * length - 1));
    for (int64_t k = 0; k < length; ++k) {
      const auto half_turns =
          static_cast<double>(k * k % (2 * length)) / static_cast<double>(length);
      chirp_.push_back(std::polar(1., -std::numbers::pi * half_turns));
      filter_[k] = filter_[(filter_.size() - k) % filter_.size()] = std::conj(chirp_[k]);
    }
    directly(filter_);
  }

  void operator()(Line& x) {
    if (chirp_.empty()) return directly(x);
    multiply(x, chirp_);
    x.resize(filter_.size());
    directly(x);
    multiply(x, filter_);
    fft_.inv(spare_, x);
    x.assign(spare_.begin(), spare_.begin() + std::ssize(chirp_));
    multiply(x, chirp_);
  }

 private:
  static constexpr int64_t kLargestFactor = 31;

  static void multiply(Line& x, const Line& by) {
    for (size_t i = 0; i < x.size(); ++i) x[i] *= by[i];
  }

  void directly(Line& x) {
    if (x.size() == 1) return;  // Eigen's needs two points.
    fft_.fwd(spare_, x);
    x.swap(spare_);
  }

  Eigen::FFT<double> fft_;
  Line chirp_, filter_, spare_;
};

/// An inverse transform is a forward one between conjugates.
template <class T>
class FourierTask final : public Task {
 public:
  FourierTask(const Json& parameters, const Bindings& sizes)
      : transform_(parse_transform(parameters.at("transform").get<std::string>())),
        shape_(evaluate_at(parameters.at("shape"), sizes)) {
    require<Error>(shape_[1] <= 1 << 29, "a transform of {} points is too long", shape_[1]);
  }

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    const int64_t n = shape_[1];
    if (n == 0) return;
    parallel_ranges(shape_[0] * shape_[2], 50 * n, [&](int64_t begin, int64_t end) {
      LineTransform transform(n);
      Line x(n);
      for (int64_t line = begin; line < end; ++line) {
        read(static_cast<const T*>(operands[0]), line, x);
        transform(x);
        write(x, line, static_cast<T*>(operands[1]));
      }
    });
  }

 private:
  /// Of number `k` of a line that has `length`.
  [[nodiscard]] int64_t position(int64_t line, int64_t length, int64_t k) const {
    return (line / shape_[2] * length + k) * shape_[2] + line % shape_[2];
  }

  void read(const T* from, int64_t line, Line& x) const {
    const int64_t n = shape_[1], stored = transform_ == Transform::to_real ? n / 2 + 1 : n;
    for (int64_t k = 0, at = position(line, stored, 0); k < stored; ++k, at += shape_[2]) {
      x[k] =
          transform_ == Transform::from_real ? from[at] : Complex(from[2 * at], from[2 * at + 1]);
      if (transform_ == Transform::to_real) {
        if (is_real(k)) x[k].imag(0);
        if (k > 0) x[n - k] = x[k];
      }
      if (transform_ == Transform::inverse || transform_ == Transform::to_real) {
        x[k] = std::conj(x[k]);
      }
    }
  }

  void write(const Line& x, int64_t line, T* to) const {
    const int64_t n = shape_[1], stored = transform_ == Transform::from_real ? n / 2 + 1 : n;
    for (int64_t k = 0, at = position(line, stored, 0); k < stored; ++k, at += shape_[2]) {
      if (transform_ == Transform::to_real) {
        to[at] = static_cast<T>(x[k].real());
        continue;
      }
      const double imaginary = transform_ == Transform::inverse ? -x[k].imag() : x[k].imag();
      to[2 * at] = static_cast<T>(x[k].real());
      to[2 * at + 1] =
          transform_ == Transform::from_real && is_real(k) ? 0 : static_cast<T>(imaginary);
    }
  }

  /// Whether a term of a real line's spectrum is its own conjugate.
  [[nodiscard]] bool is_real(int64_t k) const { return k == 0 || 2 * k == shape_[1]; }

  Transform transform_;
  Ints shape_;
};

}  // namespace

std::shared_ptr<const Task> prepare_fourier(const Json& parameters, const Bindings& sizes) {
  return prepare_typed<FourierTask>(parameters, sizes);
}

}  // namespace cupola::cpu
