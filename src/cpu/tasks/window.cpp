#include "cpu/tasks/window.h"

#include <algorithm>

#include "cpu/tasks/tasks.h"

namespace cupola::cpu {

Window::Window(const Json& parameters, const Bindings& sizes) : tap_offsets_{0} {
  const auto read = [&](const char* name) { return evaluate_at(parameters.at(name), sizes); };
  const Ints input = read("input"), output = read("output"), filter = read("filter");
  const Ints strides = read("strides"), padding = read("padding"), dilations = read("dilations");
  pixels_ = output[0];
  int64_t pitch = 1;
  for (size_t i = strides.size(); i-- > 0;) {
    axes_.push_back(
        {input[i + 1], output[i + 1], filter[i + 1], strides[i], padding[i], dilations[i]});
    const Ints inner = std::exchange(tap_offsets_, {});
    for (int64_t tap = 0; tap < filter[i + 1]; ++tap) {
      for (int64_t offset : inner) tap_offsets_.push_back(tap * dilations[i] * pitch + offset);
    }
    pixels_ *= output[i + 1];
    pitch *= input[i + 1];
  }
}

bool Window::is_pointwise() const {
  return std::ranges::all_of(axes_, [](const Axis& axis) {
    return axis.filter == 1 && axis.stride == 1 && axis.padding == 0;
  });
}

void Window::find_sources(int64_t pixel, std::span<int64_t> sources) const {
  std::ranges::fill(sources, 0);
  int64_t corner = 0, pitch = 1, inner_taps = 1;
  for (const Axis& axis : axes_) {
    const int64_t start = pixel % axis.output * axis.stride - axis.padding;
    for (int64_t tap = 0; tap < axis.filter; ++tap) {
      if (const int64_t at = start + tap * axis.dilation; 0 <= at && at < axis.input) continue;
      for (int64_t first = tap * inner_taps; first < taps(); first += axis.filter * inner_taps) {
        std::ranges::fill(sources.subspan(first, inner_taps), kPadding);
      }
    }
    corner += start * pitch;
    pixel /= axis.output;
    pitch *= axis.input;
    inner_taps *= axis.filter;
  }
  corner += pixel * pitch;
  for (int64_t tap = 0; tap < taps(); ++tap) {
    if (sources[tap] != kPadding) sources[tap] = corner + tap_offsets_[tap];
  }
}

}  // namespace cupola::cpu
