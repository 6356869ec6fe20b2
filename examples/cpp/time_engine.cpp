// Loads an engine, runs it on zeros at its usual sizes, and times it.

#include <cupola/cupola.h>

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>

#include "lane.h"

namespace {

using Clock = std::chrono::steady_clock;

std::vector<cupola::Tensor> make_tensors(const char* role,
                                         const std::vector<cupola::TensorSpec>& specs, Lane& lane) {
  std::vector<cupola::Tensor> tensors;
  for (const cupola::TensorSpec& spec : specs) {
    std::cout << role << ' ' << spec.name << ": " << cupola::name_of(spec.dtype) << '[';
    std::vector<int64_t> shape;
    for (const cupola::Dimension& axis : spec.shape) {
      std::cout << (shape.empty() ? "" : ", ") << axis.formula;
      if (axis.min != axis.max) std::cout << " = " << axis.usual;
      shape.push_back(axis.usual);
    }
    std::cout << "]\n";
    std::string bytes(spec.initial);
    bytes.resize(cupola::bytes_of(spec.dtype, shape));
    tensors.push_back({lane.upload(bytes), spec.dtype, shape});
  }
  return tensors;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void time_engine(const cupola::Engine& engine) {
  Lane lane(engine.device());
  const auto inputs = make_tensors("input", engine.inputs(), lane);
  const auto outputs = make_tensors("output", engine.outputs(), lane);
  cupola::Context context(engine, lane.stream());

  // The first call allocates scratch memory, and the second records a CUDA graph.
  for (int call = 0; call < 3; ++call) context.run(inputs, outputs);
  lane.wait();

  // Rounds are short, so that the host never waits for room in the GPU's queue.
  constexpr int kCalls = 20;
  std::vector<double> host, total;
  for (const auto end = Clock::now() + std::chrono::milliseconds(300); Clock::now() < end;) {
    const auto start = Clock::now();
    const auto microseconds = [&] {
      return std::chrono::duration<double, std::micro>(Clock::now() - start).count() / kCalls;
    };
    for (int call = 0; call < kCalls; ++call) context.run(inputs, outputs);
    host.push_back(microseconds());
    lane.wait();
    total.push_back(microseconds());
  }
  std::cout << std::fixed << std::setprecision(2) << "on " << engine.device() << ": "
            << median(total) << " us a call, " << median(host) << " us of it on the host\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: time_engine MODEL.cupola [cpu | cuda:N]\n";
    return 2;
  }
  try {
    time_engine(cupola::Engine::load(argv[1], argc == 3 ? argv[2] : ""));
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
