#include <algorithm>

#include "cpu/kernels/kernels.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/window.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

/// A matrix product for each group, whose rows are the pixels' windows, unfolded a tile at a time.
template <class T>
class Convolution final : public Task {
 public:
  Convolution(const Json& parameters, const Bindings& sizes)
      : window_(parameters, sizes),
        groups_(parameters.at("groups")),
        channels_(evaluate_at(parameters.at("filter"), sizes).back()),
        filters_(evaluate_at(parameters.at("filter"), sizes).front() / groups_) {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    constexpr int64_t kMostPixels = 256;
    const int64_t depth = window_.taps() * channels_, pitch = groups_ * filters_;
    Tiling(groups_, window_.pixels(), filters_, depth, kMostPixels).for_each([&](const Tile& tile) {
      const int64_t first_filter = tile.matrix * filters_ + tile.column;
      algebra_kernels<T>().product(
          {static_cast<T*>(operands[2]) + tile.row * pitch + first_filter, pitch},
          unfold(static_cast<const T*>(operands[0]) + tile.matrix * channels_, tile),
          {static_cast<const T*>(operands[1]) + first_filter * depth, depth}, tile.rows,
          tile.columns, depth);
    });
  }

 private:
  Matrix<const T> unfold(const T* x, const Tile& tile) const {
    const int64_t pitch = groups_ * channels_, taps = window_.taps();
    if (window_.is_pointwise()) return {x + tile.row * pitch, pitch};

    T* const windows = thread_scratch<T>(tile.rows * taps * channels_);
    T* next = windows;
    Ints sources(taps);
    for (int64_t pixel = tile.row; pixel < tile.row + tile.rows; ++pixel) {
      window_.find_sources(pixel, sources);
      for (int64_t tap = 0, run = 1; tap < taps; tap += run, run = 1) {
        if (sources[tap] == Window::kPadding) {
          next = std::fill_n(next, channels_, T{0});
          continue;
        }
        // Neighbouring pixels go in one copy, which matters when they have few channels.
        while (groups_ == 1 && tap + run < taps && sources[tap + run] == sources[tap] + run) ++run;
        next = std::copy_n(x + sources[tap] * pitch, run * channels_, next);
      }
    }
    return {windows, taps * channels_};
  }

  Window window_;
  int64_t groups_;
  int64_t channels_, filters_;  ///< Of one group.
};

template <class T>
class Depthwise final : public Task {
 public:
  Depthwise(const Json& parameters, const Bindings& sizes)
      : window_(parameters, sizes), channels_(parameters.at("groups")) {}

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    const auto multiply_add = algebra_kernels<T>().multiply_add;
    const auto* x = static_cast<const T*>(operands[0]);
    const auto* filter = static_cast<const T*>(operands[1]);
    const int64_t cycles = window_.taps() * (channels_ / 4 + 10);
    parallel_ranges(window_.pixels(), cycles, [&](int64_t begin, int64_t end) {
      const std::vector<T> zeros(channels_);
      Ints sources(window_.taps());
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        T* sum = static_cast<T*>(operands[2]) + pixel * channels_;
        std::fill_n(sum, channels_, T{0});
        window_.find_sources(pixel, sources);
        for (int64_t tap = 0; tap < window_.taps(); ++tap) {
          const T* source =
              sources[tap] == Window::kPadding ? zeros.data() : x + sources[tap] * channels_;
          multiply_add(sum, source, filter + tap * channels_, channels_);
        }
      }
    });
  }

 private:
  Window window_;
  int64_t channels_;
};

}  // namespace

std::shared_ptr<const Task> prepare_convolution(const Json& parameters, const Bindings& sizes) {
  return prepare_typed<Convolution>(parameters, sizes);
}

std::shared_ptr<const Task> prepare_depthwise(const Json& parameters, const Bindings& sizes) {
  return prepare_typed<Depthwise>(parameters, sizes);
}

}  // namespace cupola::cpu
