#pragma once

// How an attention's result is stored, together with the scalar work that follows it.

#include "cuda/jit/epilogue.h"
#include "cuda/tactics/attention/tiling.h"

namespace cupola::cuda {

/// The order of the result's axes in memory: batch, token and head, or batch, head and token.
enum class Order : uint8_t { tokens_outside, heads_outside };

/// The order in which `outputs` hold the attention's result, if each of their elements needs only
/// its own of that.
std::optional<Order> order_of(const Emitter& emitter, const Values& outputs, Value anchor);

/// What a tiling's last kernel stores: the region's outputs if it can, and else the bare result, of
/// which a generic step makes them.
class AttentionResult {
 public:
  AttentionResult(const Emitter& emitter, Value anchor, const AttentionTiling& tiling);

  [[nodiscard]] bool has_heads_outside() const { return order_ == Order::heads_outside; }

  /// The epilogue that stores it.
  std::string print(Instantiation& text) const;

  /// For a split of the keys: room for kernels/attention/partials.cuh's Partials, those as an
  /// argument, and the kernel that merges them, whose Config also gets `constants`.
  Operand allocate_partials(Emitter& emitter) const;
  std::string pass_partials(Instantiation& text, Operand partials) const;
  void merge(Emitter& emitter, Operand partials, std::vector<Constant> constants) const;

 private:
  [[nodiscard]] Expr lines() const { return type_.shape[0] * type_.shape[1] * type_.shape[2]; }

  Value anchor_;
  Type type_;
  AttentionTiling tiling_;
  std::optional<Epilogue> epilogue_;  ///< None for float64, or with no columns.
  Order order_ = Order::tokens_outside;
};

}  // namespace cupola::cuda
