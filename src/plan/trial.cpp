#include "plan/trial.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "base/half.h"

namespace cupola {
namespace {

/// A large tensor repeats a pattern of this many elements: a prime, so that no axis lines up.
constexpr int64_t kPattern = 131'071;
constexpr int64_t kWindows = 16, kWindow = 4096;

}  // namespace

// NOLINTNEXTLINE(bugprone-random-generator-seed): builds must repeat.
Trial::Trial(Device& device, const Plan& signature, std::vector<Draw> draws)
    : device_(device), draws_(std::move(draws)), fault_(device.allocate(sizeof(int32_t))) {
  const auto allocate = [&](const Type& type) {
    const int64_t elements = type.elements().evaluate(signature.usual);
    return Tensor{type.dtype, elements, device.allocate(elements * size_of(type.dtype))};
  };
  for (const Type& type : signature.inputs) {
    inputs_.push_back(allocate(type));
    fill(inputs_.size() - 1);
  }
  for (const Type& type : signature.outputs) {
    const bool is_an_input = signature.overwrites.contains(static_cast<int>(outputs_.size()));
    outputs_.push_back(allocate(is_an_input ? Type{type.dtype, {0}} : type));
  }
}

void Trial::fill(size_t input) {
  const Tensor& tensor = inputs_[input];
  const Draw& draw = draws_[input];
  const int64_t count = std::min(tensor.elements, draw.ascent > 0 ? draw.ascent : kPattern);
  tile(tensor, random_bytes(tensor.dtype, count, draw, generator_));
}

void Trial::keep_indices_in_range(const Executable& executable,
                                  std::span<const Memory> more_inputs) {
  const auto can_narrow = [](const Draw& draw) { return draw.is_index && draw.high > 0; };
  while (std::ranges::any_of(draws_, can_narrow)) {
    int32_t has_faulted = 0;
    device_.copy(fault_.get(), &has_faulted, sizeof has_faulted);
    run_once(executable, more_inputs);
    device_.copy(&has_faulted, fault_.get(), sizeof has_faulted);
    if (has_faulted == 0) return;
    for (size_t i = 0; i < draws_.size(); ++i) {
      if (!draws_[i].is_index) continue;
      draws_[i].high = std::floor(draws_[i].high / 2);
      fill(i);
    }
  }
}

std::byte* Trial::Scratch::reserve(Device& device, int64_t wanted) {
  if (wanted > bytes) {
    *this = {};
    *this = {device.allocate(wanted), wanted};
  }
  return memory.get();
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

std::vector<Launch> Trial::launches(const Executable& executable,
                                    std::span<const Memory> more_inputs) {
  const auto schedule = executable.schedule(executable.plan().usual);
  std::byte* arena = arena_.reserve(device_, schedule->memory.bytes());
  std::vector<void*> arguments;
  for (const Tensor& input : inputs_) arguments.push_back(input.memory.get());
  for (const Memory& input : more_inputs) arguments.push_back(input.get());
  for (const Tensor& output : outputs_) arguments.push_back(output.memory.get());
  std::vector<Launch> launches =
      executable.launches(*schedule, arena, reinterpret_cast<int32_t*>(fault_.get()));
  for (Launch& launch : launches) {
    launch.patch(arguments);
    launch.patches.clear();
  }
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

void Trial::run_once(const Executable& executable, std::span<const Memory> more_inputs) {
  const std::vector<Launch> once = launches(executable, more_inputs);
  device_.execute([&](Stream stream) {
    for (const Launch& launch : once) launch.task->launch(launch.operands, stream);
  });
}

Samples Trial::sample(const Executable& executable) {
  static const std::string not_a_number(1 << 18, '\xff');
  for (const Tensor& output : outputs_) tile(output, not_a_number);
  run_once(executable, {});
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

Trial::Recorded Trial::record(const Executable& executable, int runs,
                              std::span<const Memory> more_inputs) {
  const std::vector<Launch> once = launches(executable, more_inputs);
  std::vector<Launch> repeated;
  for (int i = 0; i < runs; ++i) repeated.insert(repeated.end(), once.begin(), once.end());
  const Plan& plan = executable.plan();
  return {arena_.memory, nullptr,
          device_.record(repeated, runs == 1 ? plan.variant(plan.usual).waits : Waits()), runs};
}

Trial::Recorded Trial::record_cold(const Executable& executable, int runs, int copies) {
  const std::string_view held = executable.held_weights();
  const int64_t bytes = std::ssize(held);
  std::byte* first_copy = copies_.reserve(device_, copies * bytes);
  tile({DType::u8, copies * bytes, copies_.memory}, held);

  const std::vector<Step>& steps = executable.plan().variant(executable.plan().usual).steps;
  const std::vector<Launch> once = launches(executable, {});
  const int total = (runs + copies - 1) / copies * copies;
  std::vector<Launch> repeated;
  for (int run = 0; run < total; ++run) {
    for (size_t step = 0; step < once.size(); ++step) {
      std::vector<void*>& operands = repeated.emplace_back(once[step]).operands;
      for (size_t i = 0; i < operands.size(); ++i) {
        if (steps[step].operands[i].space != Operand::Space::weight) continue;
        const ptrdiff_t offset = static_cast<const char*>(operands[i]) - held.data();
        operands[i] = first_copy + run % copies * bytes + offset;
      }
    }
  }
  return {arena_.memory, copies_.memory, device_.record(repeated), total};
}

double Trial::time(const Recorded& recorded, double to_beat) {
  const double first = time_in_turns({&recorded}, 2, INFINITY)[1];
  if (first > 2 * to_beat) return first;
  std::vector<double> turns = time_in_turns({&recorded}, 5, first);
  std::ranges::sort(turns);
  return turns[1];  // Disturbances only ever add time.
}

std::vector<double> Trial::time_in_turns(const std::vector<const Recorded*>& plans, int turns,
                                         double expected) {
  constexpr double kTurnMicroseconds = 300;
  const int runs = plans[0]->runs, count = static_cast<int>(plans.size());
  const int replays = static_cast<int>(std::clamp(kTurnMicroseconds / (expected * runs), 1., 16.));
  std::vector<double> times = device_.laps(turns * count, [&](int lap, Stream stream) {
    for (int i = 0; i < replays; ++i) plans[lap % count]->recording->replay({}, stream);
  });
  for (double& time : times) time /= replays * runs;
  return times;
}

void stop_if_ruined(Device& device, std::string_view culprit, const Error& error) {
  try {
    device.execute([](Stream) {});
  } catch (const DeviceError&) {
    fail<DeviceError>(
        "{} failed while it ran {}, and this process cannot use it again: {}. That is Cupola's "
        "fault, and CUPOLA_DUMP writes the kernels' sources for a report. To get past it, pass a "
        "lower optimization_level, or leave the layer to PyTorch with torch_executed_ops.",
        device.name(), culprit, error.what());
  }
}

}  // namespace cupola
