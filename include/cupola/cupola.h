#pragma once

// Runs a saved engine from C++17 or later, with neither Python nor libtorch. See docs/cpp.md.

#include <cupola/error.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace cupola {

enum class DataType : uint8_t {
  boolean,
  uint8,
  int8,
  int16,
  int32,
  int64,
  float16,
  bfloat16,
  float32,
  float64,
  float8_e4m3fn,
  float8_e5m2,
};

/// "float16" and the like.
CUPOLA_API std::string_view name_of(DataType dtype);
CUPOLA_API size_t bytes_of(DataType dtype, const std::vector<int64_t>& shape = {});

/// The sizes that an axis may have. They are all one if it is static.
struct Dimension {
  int64_t min, usual, max;  ///< It was tuned at `usual`. With no bound, `max` is INT64_MAX.
  std::string formula;      ///< Such as "224" or "2 * s0". Axes that share a symbol go together.
  /// Whether an output's size depends on data. The rest then describes its bound.
  bool is_counted = false;
};

/// One of an engine's inputs or outputs.
struct TensorSpec {
  std::string name;
  DataType dtype;
  std::vector<Dimension> shape;
  bool is_updated = false;  ///< Whether calls write to this input.
  /// If this input is the model's own state, such as a cache: the bytes to start it with, in host
  /// memory that lasts as long as the engine.
  std::string_view initial = {};
};

/// A view of the caller's memory on the engine's device. It is dense and row-major, and aligned to
/// 16 bytes on a GPU, or to its elements on the CPU.
struct Tensor {
  void* data;
  DataType dtype;
  std::vector<int64_t> shape;
};

/// A model on its device. Copies share it, and any number of threads may use it.
class CUPOLA_API Engine {
 public:
  /// `device` is "cpu" or "cuda:N"; by default the CPU or cuda:0, as the engine was built. On
  /// another kind of device it is planned again, with a line on standard error.
  /// Throws EngineFileError or DeviceError, or UnsupportedError if parts of it need PyTorch.
  static Engine load(const std::filesystem::path& path, const std::string& device = "");

  [[nodiscard]] std::string device() const;
  [[nodiscard]] const std::vector<TensorSpec>& inputs() const;
  [[nodiscard]] const std::vector<TensorSpec>& outputs() const;

  /// The shape of each output for these inputs, whose `data` is not used. A size that depends on
  /// data is at its bound. Throws InputError.
  [[nodiscard]] std::vector<std::vector<int64_t>> output_shapes(
      const std::vector<Tensor>& inputs) const;

  /// Whether calls can be joined into a batch: all tensors have one dynamic size as their first,
  /// and the engine's graph proves that no row affects another. This reads the whole graph.
  [[nodiscard]] bool has_independent_rows() const;

 private:
  friend class Context;
  struct State;

  explicit Engine(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// The scratch memory and CUDA graphs for calls on one stream. One thread at a time may use it.
/// It keeps its engine alive, and destroying it waits for the device.
class CUPOLA_API Context {
 public:
  /// `stream` is a cudaStream_t or a CUstream on the engine's GPU. The CPU ignores it.
  explicit Context(const Engine& engine, void* stream = nullptr);
  Context(Context&& other) noexcept;
  Context& operator=(Context&& other) noexcept;
  ~Context();

  /// Queues a call on the stream; on the CPU, runs it. Throws InputError, before any work, if a
  /// tensor does not fit; or for an index out of range: on the CPU this call's, and on a GPU that
  /// of an earlier call.
  void run(const std::vector<Tensor>& inputs, const std::vector<Tensor>& outputs);
  /// Waits for the stream. Throws InputError if a call of this context met an index out of range.
  void wait();

  /// The shapes that the last call's outputs really have. Each output is dense in that shape, at
  /// the start of its memory. If any size depends on data, this waits for the stream.
  [[nodiscard]] std::vector<std::vector<int64_t>> result_shapes();

 private:
  class Caller;

  std::unique_ptr<Caller> caller_;
};

}  // namespace cupola
