#pragma once

// What each architecture of GPU has, and how fast it is. Only the errata of
// libraries test a compute capability elsewhere.

#include "runtime/plan.h"

namespace cupola::cuda {

struct Features {
  /// And the mma.sync shapes that are two chunks deep. Without it, copies pass through registers.
  bool cp_async = false;
  bool bf16 = false;
  bool fp8 = false;    ///< On tensor cores, and in conversions.
  bool pdl = false;    ///< Programmatic dependent launch.
  bool wgmma = false;  ///< And TMA, which only the wgmma kernels use.
  int largest_cluster = 1;
};

/// Of one multiprocessor.
struct Rates {
  /// The operations in a cycle: of dense products on tensor cores with float32 sums, if it has any
  /// for the type, and else of plain multiply-adds.
  int f16, tf32, f32, f64;
  /// Roughly the clock of a large product, and the share of the memory's bandwidth.
  double megahertz, bytes_a_microsecond;
  /// How much of the tensor cores' rate our kernels can reach. Where the full rate needs tcgen05,
  /// which only the libraries use, mma.sync is taken to run as on an A100.
  double mma_share = 1;
  bool are_guessed = false;  ///< From a related architecture, so a report does not cite them.
  int i8 = 2 * f16;          ///< With 32-bit sums. FP8 has the same.
};

struct Hardware {
  int capability;                 ///< 90 for sm_90.
  std::string_view nvrtc_suffix;  ///< It unlocks instructions that later GPUs lack.
  int multiprocessors, shared_kibibytes, l2_mebibytes;  ///< Of a typical GPU.
  Features has;
  Rates rates;
};

constexpr int kOldestCapability = 75;

/// 90 for "sm_90".
int capability_of(const std::string& architecture);

/// The row for a target's `limits`, or else for its architecture. One that is not listed gets the
/// last row before it whose instructions later GPUs have too.
const Hardware& hardware_of(const Target& target);

/// A stand-in for a GPU that is absent, such as "sm_89". Throws UnsupportedError for others.
Target typical_target(const std::string& architecture);

/// What one of a GPU's multiprocessors does in a cycle, by a Note's `arithmetic`. Empty if that is
/// not known.
std::map<std::string, int> flops_a_cycle(const Target& target);

}  // namespace cupola::cuda
