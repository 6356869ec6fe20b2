#include "plan/trial.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>

#include "base/half.h"

namespace cupola {
namespace {

/// A large tensor repeats a pattern of this many elements: a prime, so that no axis lines up.
constexpr int64_t kPattern = 131'071;
constexpr int64_t kWindows = 16, kWindow = 4096;

std::string random_bytes(DType dtype, int64_t count, double scale, std::minstd_rand& generator) {
  std::string bytes(count * size_of(dtype), '\0');
  if (!is_float(dtype) && dtype != DType::boolean) return bytes;
  std::uniform_real_distribution<float> uniform(-1, 1);
  with_type(dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      const float draw = uniform(generator);
      const T value(is_float(dtype) ? draw * static_cast<float>(scale) : draw > -0.75F ? 1.F : 0.F);
      std::memcpy(&bytes[i * sizeof(T)], &value, sizeof(T));
    }
  });
  return bytes;
}

}  // namespace

Trial::Trial(Device& device, const Plan& signature, const std::vector<double>& scales)
    : device_(device) {
  const auto allocate = [&](const Type& type) {
    const int64_t elements = type.elements().evaluate(signature.usual);
    Tensor tensor{type.dtype, elements, device.allocate(elements * size_of(type.dtype))};
    arguments_.push_back(tensor.memory.get());
    return tensor;
  };
  std::minstd_rand generator;  // NOLINT(bugprone-random-generator-seed): builds must repeat.
  for (const Type& type : signature.inputs) {
    const Tensor tensor = allocate(type);
    tile(tensor, random_bytes(type.dtype, std::min(tensor.elements, kPattern),
                              scales[inputs_.size()], generator));
    inputs_.push_back(tensor);
  }
  for (const Type& type : signature.outputs) {
    const bool is_an_input = signature.overwrites.contains(static_cast<int>(outputs_.size()));
    outputs_.push_back(allocate(is_an_input ? Type{type.dtype, {0}} : type));
  }
}

std::string_view Trial::input(size_t index) const {
  const Tensor& tensor = inputs_[index];
  return {reinterpret_cast<const char*>(tensor.memory.get()),
          static_cast<size_t>(tensor.elements * size_of(tensor.dtype))};
}

void Trial::tile(const Tensor& tensor, std::string_view pattern) {
  const int64_t bytes = tensor.elements * size_of(tensor.dtype);
  int64_t filled = std::min(bytes, std::ssize(pattern));
  device_.copy(tensor.memory.get(), pattern.data(), filled);
  for (; filled < bytes; filled *= 2) {
    device_.copy(tensor.memory.get() + filled, tensor.memory.get(),
                 std::min(filled, bytes - filled));
  }
}

std::vector<Launch> Trial::launches(const Executable& executable) {
  const auto schedule = executable.schedule(executable.plan().usual);
  if (schedule->memory.bytes() > arena_bytes_) {
    arena_.reset();
    arena_bytes_ = -1;
    arena_ = device_.allocate(schedule->memory.bytes());
    arena_bytes_ = schedule->memory.bytes();
  }
  std::vector<Launch> launches = executable.launches(*schedule, arena_.get());
  for (Launch& launch : launches) launch.patch(arguments_);
  return launches;
}

std::vector<double> Trial::read_back(const Tensor& tensor) {
  const bool whole = tensor.elements <= kWindows * kWindow;
  const int64_t windows = whole ? 1 : kWindows, width = whole ? tensor.elements : kWindow;
  std::vector<double> values;
  values.reserve(windows * width);
  // A spoilt boolean is no valid bool.
  with_type(tensor.dtype, [&]<class Stored>(Stored) {
    using T = std::conditional_t<std::is_same_v<Stored, bool>, uint8_t, Stored>;
    std::vector<T> window(width);
    for (int64_t i = 0; i < windows; ++i) {
      const int64_t first = whole ? 0 : (tensor.elements - width) * i / (windows - 1);
      device_.copy(window.data(), tensor.memory.get() + first * sizeof(T), width * sizeof(T));
      for (T value : window) values.push_back(static_cast<double>(Held<T>(value)));
    }
  });
  return values;
}

Samples Trial::sample(const Executable& executable) {
  static const std::string not_a_number(1 << 18, '\xff');
  for (const Tensor& output : outputs_) tile(output, not_a_number);
  const std::vector<Launch> once = launches(executable);
  device_.execute([&](Stream stream) {
    for (const Launch& launch : once) launch.task->launch(launch.operands, stream);
  });
  Samples samples;
  for (const Tensor& output : outputs_) samples.push_back(read_back(output));
  return samples;
}

Samples Trial::sample_with_nan(const Executable& executable, size_t input) {
  const Tensor& tensor = inputs_[input];
  const int64_t bytes = std::min<int64_t>(tensor.elements, 1) * size_of(tensor.dtype);
  const int64_t not_a_number = -1;
  int64_t original = 0;
  device_.copy(&original, tensor.memory.get(), bytes);
  device_.copy(tensor.memory.get(), &not_a_number, bytes);
  Samples samples = sample(executable);
  device_.copy(tensor.memory.get(), &original, bytes);
  return samples;
}

double Trial::time(const Executable& executable, double to_beat) {
  const std::vector<Launch> once = launches(executable);
  // Short plans are repeated within one recording, or its launch would be all that is timed.
  const int repeats = once.size() <= 4 && (to_beat < 100 || std::isinf(to_beat)) ? 8 : 1;
  std::vector<Launch> repeated;
  for (int i = 0; i < repeats; ++i) repeated.insert(repeated.end(), once.begin(), once.end());
  const std::unique_ptr<Recording> recording = device_.record(repeated);
  const auto round = [&](int replays) {
    return device_.execute([&](Stream stream) {
      for (int i = 0; i < replays; ++i) recording->replay(arguments_, stream);
    }) / (replays * repeats);
  };

  round(1);
  const double first = round(1);
  if (first > 2 * to_beat) return first;
  constexpr double kRoundMicroseconds = 400;
  const int replays = static_cast<int>(std::clamp(kRoundMicroseconds / (first * repeats), 2., 16.));
  std::array<double, 5> rounds{};
  for (double& microseconds : rounds) microseconds = round(replays);
  std::ranges::sort(rounds);
  return rounds[1];  // Disturbances only ever add time.
}

}  // namespace cupola
