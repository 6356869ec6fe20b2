// Stands in for the driver, cuBLASLt, cuDNN and cuFFT, for tests/runtime/test_other_gpus.py. It
// runs nothing, but prints what it is asked to. Its GPU is described by variables of the
// environment. It has only functions that a driver for CUDA 12.4 has.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

int setting(const char* name) { return std::atoi(std::getenv(name)); }

template <class T>
int give(T* place, T value) {
  *place = value;
  return 0;
}

void* handle() { return std::calloc(1, 8); }

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  const unsigned* attributes;  ///< The first is the cluster, whose size is the third word.
  unsigned attribute_count;

  [[nodiscard]] unsigned cluster() const { return attribute_count > 0 ? attributes[2] : 1; }
};

/// Attribute 0 is the id, and attribute 2 the number of splits.
struct Algorithm {
  uint32_t attributes[16];
};

struct Pick {
  Algorithm algorithm;
  size_t workspace;
  int state, unused[5];
};

}  // namespace

#define SUCCEEDS(name) \
  int name() { return 0; }
#define MAKES(name) \
  int name(void** made) { return give(made, handle()); }

extern "C" {

// clang-format off
SUCCEEDS(cuInit) SUCCEEDS(cuCtxGetCurrent) SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventElapsedTime)
SUCCEEDS(cuMemcpyAsync) SUCCEEDS(cuMemFree_v2) SUCCEEDS(cuMemFreeHost) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuTensorMapEncodeTiled) SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceTotalMem_v2)
MAKES(cuDevicePrimaryCtxRetain) MAKES(cuStreamCreate) MAKES(cuEventCreate) MAKES(cuMemHostAlloc)
MAKES(cuModuleGetFunction)

SUCCEEDS(cublasLtMatmulDescSetAttribute) SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute) SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulDescDestroy) SUCCEEDS(cublasLtMatrixLayoutDestroy)
MAKES(cublasLtCreate) MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatrixLayoutCreate)
MAKES(cublasLtMatmulPreferenceCreate)

int cuDriverGetVersion(int* version) { return give(version, setting("DRIVER")); }
// clang-format on
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuMemAlloc_v2(void** memory, size_t bytes) {
  return give(memory, std::aligned_alloc(256, (bytes + 255) / 256 * 256));
}

int cuDeviceGetName(char* name) {
  std::strcpy(name, "Stand-in");
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute) {
  switch (attribute) {
    case 16: return give(value, setting("MULTIPROCESSORS"));
    case 75: return give(value, setting("CAPABILITY") / 10);
    case 76: return give(value, setting("CAPABILITY") % 10);
    case 97: return give(value, 227 << 10);  // Shared memory.
    default: return give(value, 1);
  }
}

/// All memory is the GPU's.
int cuPointerGetAttributes(unsigned /*count*/, int* /*names*/, unsigned** values) {
  return give(values[0], 2U);
}

int cuModuleLoadData(void** module, const char* image) {
  const char* target = image[0] == '\x7f' ? nullptr : std::strstr(image, ".target ");
  std::printf("module %.*s\n", target ? static_cast<int>(std::strcspn(target, "\n")) : 5,
              target ? target : "cubin");
  return give(module, handle());
}

int cuOccupancyMaxActiveClusters(int* clusters, void* /*function*/, const LaunchConfig* config) {
  return give(clusters, static_cast<int>(setting("CLUSTERED") / config->cluster()));
}

int cuLaunchKernelEx(const LaunchConfig* config) {
  std::printf("launch %u %u\n", config->grid[0], config->cluster());
  return 0;
}

int cufftGetProperty(int /*kind*/, int* value) { return give(value, 1); }
size_t cudnnGetVersion() { return 91002; }
size_t cublasLtGetVersion() { return setting("CUBLAS"); }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int most,
                                   Pick* picks, int* count) {
  picks[0] = {{{66, 0, static_cast<uint32_t>(setting("SPLITS"))}}};
  if (most > 1) picks[1] = {{{21, 0, 1}}};
  return give(count, most > 1 ? 2 : 1);
}

int cublasLtMatmulAlgoConfigGetAttribute(const Algorithm* algorithm, int attribute, void* value,
                                         size_t bytes) {
  std::memcpy(value, &algorithm->attributes[attribute], bytes);
  return 0;
}

int cublasLtMatmul(void*, void*, void*, size_t a, void*, size_t b, void*, void*, void*, void*,
                   size_t result, void*, const Algorithm* algorithm) {
  std::printf("matmul %u %zu %zu %zu\n", algorithm->attributes[0], a, b, result);
  return 0;
}
}
