#include "cuda/jit/kernel.h"

#include "base/hash.h"

namespace cupola::cuda {

Step to_step(Kernel kernel, Sources& sources) {
  std::string name = digest(kernel.source);
  sources[name] = std::move(kernel.source);
  return {.kind = "cuda.kernel",
          .parameters = {{"sizes", kernel.sizes},
                         {"grid", kernel.grid},
                         {"threads", kernel.threads},
                         {"shared_bytes", kernel.shared_bytes},
                         {"cluster", kernel.cluster}},
          .operands = std::move(kernel.operands),
          .code = std::move(name)};
}

}  // namespace cupola::cuda
