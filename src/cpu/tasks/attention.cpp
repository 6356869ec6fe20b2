#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/kernels/kernels.h"
#include "cpu/tasks/tasks.h"
#include "cpu/tasks/work.h"
#include "ir/masking.h"

namespace cupola::cpu {
namespace {

/// Holds the scores of one block of queries at a time, so its memory is linear in the keys.
template <class T>
class Attention final : public Task {
 public:
  Attention(const Json& parameters, const Bindings& sizes)
      : scale_(parameters.at("scale")),
        fill_(static_cast<T>(std::get<double>(
            scalar_from_json(parameters.value("fill", scalar_to_json(Masking().fill)))))),
        empty_(parameters.value("safe", true) ? 0 : std::numeric_limits<T>::quiet_NaN()),
        step_(parameters.value("step", 1.)),
        top_(parameters.value("top", T{0})),
        replaces_(parameters.value("replaces", Replaces::nothing)),
        is_causal_(parameters.at("causal")),
        hides_future_(parameters.value("future", false)) {
    for (const Json& each : parameters.at("strides")) strides_.push_back(evaluate_at(each, sizes));
    has_mask_ = strides_.size() > kMask && parameters.at("boolean_mask").get<bool>();
    has_bias_ = strides_.size() > kMask + (has_mask_ ? 1 : 0);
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
  using Replaces = Masking::Replaces;
  enum Index : uint8_t { kQuery, kKey, kValue, kMask };

  /// One query's elements of a mask or a bias.
  template <class Element>
  struct Row {
    const Element* data = nullptr;
    int64_t stride = 0;

    Element operator[](int64_t key) const { return data[key * stride]; }
  };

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
    T* const bias = has_mask_ || has_bias_ || hides_future_ ? scores + tile.rows * keys : nullptr;
    kernels.product({scores, keys}, rows_from(kQuery, tile.row, head), rows_from(kKey, 0, group),
                    tile.rows, keys, depth_);
    for (int64_t i = 0; i < tile.rows; ++i) {
      const int64_t query = tile.row + i, seen = keys_before(query + 1);
      T* row = scores + i * keys;
      if (bias != nullptr) mask_row(operands, item, head, query, std::span(row, seen), bias);
      kernels.softmax(row, scale_, bias, seen, empty_);
      if (top_ > 0) quantize(std::span(row, seen));
      std::fill(row + seen, row + keys, T{0});
    }
    const Matrix<const T> values = rows_from(kValue, 0, group);
    const int64_t first = ((item * queries_ + tile.row) * heads_ + head) * width_;
    kernels.product({static_cast<T*>(operands.back()) + first, heads_ * width_}, {scores, keys},
                    {values.data, 1, values.row_stride}, tile.rows, width_, keys);
  }

  /// A NaN becomes 0.
  void quantize(std::span<T> weights) const {
    const auto step = static_cast<T>(step_), inverse = static_cast<T>(1 / step_);
    for (T& weight : weights)
      weight = weight > 0 ? std::min(std::rint(weight * inverse), top_) * step : 0;
  }

  /// Gives what is to be `added` to one query's scaled `products`, and clears those that the fill
  /// replaces.
  void mask_row(std::span<void* const> operands, int64_t item, int64_t head, int64_t query,
                std::span<T> products, T* added) const {
    const auto row_of = [&]<class Element>(size_t index, Element) -> Row<Element> {
      const Ints& strides = strides_[index];
      const int64_t offset = item * strides[0] + head * strides[1] + query * strides[2];
      return {static_cast<const Element*>(operands[index]) + offset, strides[3]};
    };
    const auto mask = has_mask_ ? row_of(kMask, uint8_t{}) : Row<uint8_t>{};
    const auto bias = has_bias_ ? row_of(strides_.size() - 1, T{}) : Row<T>{};
    for (int64_t key = 0; key < std::ssize(products); ++key) {
      added[key] = has_bias_ ? bias[key] : 0;
      const bool is_hidden = has_mask_ ? mask[key] == 0 : hides_future_ && key > query;
      if (!is_hidden) continue;
      added[key] = replaces_ == Replaces::score ? fill_ : added[key] + fill_;
      if (replaces_ != Replaces::nothing) products[key] = 0;
    }
  }

  T scale_, fill_;
  T empty_;  ///< Each weight of a row whose scores are all -inf.
  double step_;
  T top_;  ///< The most steps that a weight is rounded to, or 0 if it is not.
  Replaces replaces_;
  bool is_causal_, hides_future_, has_mask_, has_bias_;
  std::vector<Ints> strides_;
  int64_t batch_, queries_, keys_, heads_, groups_;
  int64_t depth_, width_;  ///< Of a key, and of a value.
};

}  // namespace

std::shared_ptr<const Task> prepare_attention(const Json& parameters, const Bindings& sizes) {
  return prepare_typed<Attention>(parameters, sizes);
}

}  // namespace cupola::cpu
