#pragma once

// What a server would have of its own: a stream and memory, on a GPU or on the CPU.

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

class Lane {
 public:
  explicit Lane(const std::string& device) {
    if (device == "cpu") return;
#ifdef WITH_CUDA
    check(cudaSetDevice(std::stoi(device.substr(device.find(':') + 1))));
    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream));
    stream_.reset(stream, cudaStreamDestroy);
#else
    throw std::runtime_error("this program was built without the CUDA toolkit: pass \"cpu\"");
#endif
  }

  [[nodiscard]] void* stream() const { return stream_.get(); }

  /// A copy on the device, which lasts as long as the lane.
  void* upload(std::string_view bytes) {
#ifdef WITH_CUDA
    if (stream_) {
      void* data = nullptr;
      check(cudaMalloc(&data, bytes.size()));
      memory_.emplace_back(data, cudaFree);
      check(cudaMemcpy(data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
      return data;
    }
#endif
    const auto copy = std::make_shared<std::vector<char>>(bytes.begin(), bytes.end());
    memory_.push_back(copy);
    return copy->data();
  }

  [[nodiscard]] std::string download(const void* data, size_t size) const {
    wait();
    std::string bytes(size, '\0');
#ifdef WITH_CUDA
    if (stream_) check(cudaMemcpy(bytes.data(), data, size, cudaMemcpyDeviceToHost));
#endif
    if (!stream_ && size > 0) std::memcpy(bytes.data(), data, size);
    return bytes;
  }

  void wait() const {
#ifdef WITH_CUDA
    if (stream_) check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream())));
#endif
  }

 private:
#ifdef WITH_CUDA
  static void check(cudaError_t error) {
    if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
  }
#endif

  std::shared_ptr<void> stream_;
  std::vector<std::shared_ptr<void>> memory_;
};
