#pragma once

// The CUDA tactics. Each is one file here, and one line in the list in cuda/backend.cpp.

#include "plan/tactic.h"

namespace cupola::cuda {

/// A kernel printed from a scalar program: a region's, or a norm's with the work that it reads.
extern const Tactic kGenerated, kGeneratedWithInput;
/// Our own matmul and convolution: alone, with the norm before it, and two or three side by side.
extern const Tactic kProduct, kNormedProduct, kTwoProducts, kThreeProducts;
/// Two layers on one input whose results only meet element by element.
extern const Tactic kGatedProduct;
/// A product, the norm of its rows, and a layer or a gate's two after that, as two kernels.
extern const Tactic kProductsAcrossNorm, kGateAcrossNorm;
/// Products of a few rows by large weights, with the norm before them and the stores after them.
extern const Tactic kGemv;
extern const Tactic kSideBySide;      ///< Small regions of scalar work, as one kernel.
extern const Tactic kSummedProducts;  ///< Two large products that are only added, as one.
extern const Tactic kPooledStem;      ///< A first layer and the max pool after it.
/// A large product, or a sum of two, and a narrow one on its result.
extern const Tactic kRelayedProduct, kRelayedSum;
/// A product in two kernels, of which the second may also run the reductions that follow.
extern const Tactic kSplitProduct, kSplitReducedProduct;
/// A depthwise convolution: alone, with the layer before or after it, and with both.
extern const Tactic kDepthwise, kDepthwisePair, kInvertedResidual;
/// Kernels on images of any layout: alone, and with the region that stores a view of the result.
/// The longer stencil also takes a max pool with its indices.
extern const Tactic kStencil, kLongerStencil, kSample, kViewedSample, kSeparable, kViewedSeparable;
/// A group norm or an instance norm of a channels-last image: alone, and with the layer before it.
extern const Tactic kGroupNorm, kProductWithMoments;
extern const Tactic kGroupNormWithInput;  ///< It also stores its input, such as a concatenation.
extern const Tactic kExcite, kSqueezeExcite;  ///< Two small layers, and a sum before them.
/// Two large layers, and with them a gate's layer or a transposition.
extern const Tactic kChain, kLongerChain;
/// Attention: alone, and with the region that transposes or gates its result.
extern const Tactic kAttention, kViewedAttention;
extern const Tactic kAttentionProducts;  ///< For wide heads: a softmax between two library calls.
extern const Tactic kForeign;            ///< A user's Triton kernel.
extern const Tactic kCublasLt, kCublasLtFp8;
extern const Tactic kCudnn;
/// A recurrent layer: as a loop of cuBLASLt's products, and as one kernel that keeps its weights.
extern const Tactic kStepwise, kRecurrent;
/// A Fourier transform: by cuFFT, by our kernels, and by those with the work on the result's parts.
extern const Tactic kCufft, kStockham, kStockhamWithParts;
extern const Tactic kScan, kCompact, kSort, kSearch, kBag, kScatter;
extern const Tactic kNms, kRoiAlign;
extern const Tactic kRouted;  ///< The product of a mixture of experts.

}  // namespace cupola::cuda
