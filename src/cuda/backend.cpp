#include "cuda/backend.h"

#include <array>

#include "cuda/driver/watch.h"
#include "cuda/hardware.h"
#include "cuda/jit/generate.h"
#include "cuda/jit/nvrtc.h"
#include "cuda/step_kinds.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

Step generic_step(const Graph& graph, const Problem& problem, Sources& sources) {
  const Program program = lower(graph);
  return generate_step(program, mappings(program, problem.target, problem.usual)[0], sources);
}

bool overlaps(const Target& target) { return hardware_of(target).has.pdl; }
bool has_fp8(const Target& target) { return hardware_of(target).has.fp8; }
int64_t cache_bytes(const Target& target) {
  return int64_t{hardware_of(target).l2_mebibytes} << 20;
}

}  // namespace

const Backend& backend() {
  static const std::array tactics{
      kGenerated,
      kGeneratedWithInput,
      kProduct,
      kNormedProduct,
      kTwoProducts,
      kThreeProducts,
      kGatedProduct,
      kProductsAcrossNorm,
      kGateAcrossNorm,
      kGemv,
      kSummedProducts,
      kRelayedProduct,
      kRelayedSum,
      kPooledStem,
      kSplitProduct,
      kSplitReducedProduct,
      kDepthwise,
      kDepthwisePair,
      kInvertedResidual,
      kStencil,
      kLongerStencil,
      kSample,
      kViewedSample,
      kSeparable,
      kViewedSeparable,
      kGroupNorm,
      kGroupNormWithInput,
      kProductWithMoments,
      kExcite,
      kSqueezeExcite,
      kChain,
      kLongerChain,
      kAttention,
      kViewedAttention,
      kAttentionProducts,
      kForeign,
      kCublasLt,
      kCublasLtFp8,
      kCudnn,
      kStepwise,
      kRecurrent,
      kCufft,
      kStockham,
      kStockhamWithParts,
      kScan,
      kCompact,
      kSort,
      kSearch,
      kBag,
      kRouted,
      kScatter,
      kSideBySide,
      kNms,
      kRoiAlign,
  };
  static const Backend backend{.tactics = tactics,
                               .generic = generic_step,
                               .compile = compile_kernel,
                               .is_timed = true,
                               .watcher = watcher_source(),
                               .overlaps = overlaps,
                               .step_kinds = &step_kinds(),
                               .cache_bytes = cache_bytes,
                               .has_fp8 = has_fp8};
  return backend;
}

}  // namespace cupola::cuda
