#include <algorithm>
#include <limits>

#include "cpu/kernels/kernels.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"

namespace cupola::cpu {
namespace {

/// Holds the scores of one block of queries at a time, so its memory is linear in the keys.
template <class T>
class Attention final : public Task {
 public:
  Attention(const Json& parameters, const Bindings& sizes)
      : scale_(parameters.at("scale")),
        is_causal_(parameters.at("causal")),
        is_mask_boolean_(parameters.at("boolean_mask")) {
    for (const Json& each : parameters.at("strides")) strides_.push_back(evaluate_at(each, sizes));
    const Ints query = evaluate_at(parameters.at("query"), sizes);
    const Ints value = evaluate_at(parameters.at("value"), sizes);
    std::tie(batch_, queries_, heads_, depth_) = std::tie(query[0], query[1], query[2], query[3]);
    std::tie(keys_, groups_, width_) = std::tie(value[1], value[2], value[3]);
  }

  void launch(std::span<void* const> operands, Stream /*stream*/) const override {
    constexpr int64_t kMostQueries = 128;
    Tiling(batch_ * heads_, queries_, 1, keys_ * (depth_ + width_), kMostQueries)
        .for_each([&](const Tile& tile) { attend(operands, tile); });
  }

 private:
  enum Index : uint8_t { kQuery, kKey, kValue, kMask };

  void attend(std::span<void* const> operands, const Tile& tile) const {
    const AlgebraKernels<T>& kernels = algebra_kernels<T>();
    const int64_t item = tile.matrix / heads_, head = tile.matrix % heads_;
    const int64_t group = head / (heads_ / groups_);
    const auto rows_from = [&](Index index, int64_t row, int64_t of_head) -> Matrix<const T> {
      const Ints& strides = strides_[index];
      const int64_t offset = item * strides[0] + row * strides[1] + of_head * strides[2];
      return {static_cast<const T*>(operands[index]) + offset, strides[1]};
    };
    const auto keys_before = [&](int64_t end) { return is_causal_ ? std::min(keys_, end) : keys_; };

    const int64_t keys = keys_before(tile.row + tile.rows);
    T* const scores = thread_scratch<T>((tile.rows + 1) * keys);
    T* const bias = strides_.size() > kMask ? scores + tile.rows * keys : nullptr;
    kernels.product({scores, keys}, rows_from(kQuery, tile.row, head), rows_from(kKey, 0, group),
                    tile.rows, keys, depth_);
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int64_t query = tile.row + i, seen = keys_before(query + 1);
      if (bias != nullptr) read_mask(operands[kMask], item, head, query, std::span(bias, seen));
      T* row = scores + i * keys;
      kernels.softmax(row, scale_, bias, seen);
      std::fill(row + seen, row + keys, T{0});
    }
    const Matrix<const T> values = rows_from(kValue, 0, group);
    const int64_t first = ((item * queries_ + tile.row) * heads_ + head) * width_;
    kernels.product({static_cast<T*>(operands.back()) + first, heads_ * width_}, {scores, keys},
                    {values.data, 1, values.row_stride}, tile.rows, width_, keys);
  }

  /// Gives what the mask adds to one query's scores.
  void read_mask(const void* mask, int64_t item, int64_t head, int64_t query,
                 std::span<T> bias) const {
    constexpr std::array kBiases{-std::numeric_limits<T>::infinity(), T{0}};
    const Ints& strides = strides_[kMask];
    int64_t at = item * strides[0] + head * strides[1] + query * strides[2];
    for (T& added : bias) {
      added = is_mask_boolean_ ? kBiases[static_cast<const uint8_t*>(mask)[at] != 0]
                               : static_cast<const T*>(mask)[at];
      at += strides[3];
    }
  }

  T scale_;
  bool is_causal_, is_mask_boolean_;
  std::vector<Ints> strides_;
  int64_t batch_, queries_, keys_, heads_, groups_;
  int64_t depth_, width_;  ///< Of a key, and of a value.
};

}  // namespace

std::shared_ptr<const Task> prepare_attention(const Json& parameters, const Bindings& sizes) {
  return prepare_typed<Attention>(parameters, sizes);
}

}  // namespace cupola::cpu
