#include "cuda/jit/kernel.h"

#include "base/hash.h"

namespace cupola::cuda {

std::string add_source(std::string source, Sources& sources) {
  std::string name = digest(source);
  sources[name] = std::move(source);
  return name;
}

Step to_step(Kernel kernel, Sources& sources) {
  Step step{.kind = "cuda.kernel",
            .parameters = {{"sizes", kernel.sizes},
                           {"grid", kernel.grid},
                           {"threads", kernel.threads},
                           {"shared_bytes", kernel.shared_bytes},
                           {"cluster", kernel.cluster},
                           {"tensor_maps", kernel.maps}},
            .operands = std::move(kernel.operands),
            .code = add_source(std::move(kernel.source), sources)};
  if (kernel.persistent) step.parameters["persistent"] = *kernel.persistent;
  if (kernel.is_cooperative) step.parameters["cooperative"] = true;
  if (kernel.prefers_cache) step.parameters["prefers_cache"] = true;
  return step;
}

}  // namespace cupola::cuda
