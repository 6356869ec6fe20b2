#pragma once

#include "cuda/driver/library_calls.h"

namespace cupola::cuda {

/// The parameters of a step that runs one of our kernels, and then `count` times a product and that
/// kernel again. The product takes the first three operands, and no workspace. The kernel takes
/// them all, then the number of the round as an i64, from -1 on, and then its sizes.
struct LibraryLoop {
  static constexpr const char* kKind = "cuda.loop";

  Expr count;
  CublasLtCall product;
  Json kernel;  ///< As for a step of kind "cuda.kernel".
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LibraryLoop, count, product, kernel)

std::shared_ptr<const Task> prepare_loop(Device& device, const Step& step, std::string_view cubin,
                                         const Bindings& sizes);

}  // namespace cupola::cuda
