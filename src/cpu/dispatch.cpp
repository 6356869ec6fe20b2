// Picks the kernels for the processor at hand.

#include <cstdlib>
#include <string_view>

#include "cpu/kernels/kernels.h"

namespace cupola::cpu {
namespace {

struct Kernels {
  const LaneKernels* lanes;
  const AlgebraKernels<float>* floats;
  const AlgebraKernels<double>* doubles;
};

Kernels choose() {
  const char* forced = std::getenv("CUPOLA_CPU_BASELINE");
  if (forced == nullptr || std::string_view(forced) != "1") {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      return {&avx2::kLanes, &avx2::kFloat, &avx2::kDouble};
    }
#endif
  }
  return {&baseline::kLanes, &baseline::kFloat, &baseline::kDouble};
}

const Kernels& chosen() {
  static const Kernels kernels = choose();
  return kernels;
}

}  // namespace

const LaneKernels& lane_kernels() { return *chosen().lanes; }

template <>
const AlgebraKernels<float>& algebra_kernels() {
  return *chosen().floats;
}

template <>
const AlgebraKernels<double>& algebra_kernels() {
  return *chosen().doubles;
}

}  // namespace cupola::cpu
