#include <array>

#include "cpu/cpu.h"
#include "cpu/step_kinds.h"
#include "cpu/tactics/tactics.h"

namespace cupola::cpu {

const Backend& backend() {
  static const std::array tactics{kGeneric,  kMatmul,     kConvolution, kAttention, kScan,
                                  kCompact,  kSort,       kSearch,      kBag,       kNms,
                                  kRoiAlign, kRecurrence, kFourier,     kRouted};
  static const Backend backend{.tactics = tactics,
                               .generic = generic_step,
                               .compile = nullptr,
                               .is_timed = false,
                               .step_kinds = &step_kinds()};
  return backend;
}

}  // namespace cupola::cpu
