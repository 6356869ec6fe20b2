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

  /// As in kernels/attention/partials.cuh.
  struct Partials {
    Operand data;
    Expr split;
  };
  /// For an attention of `tiles`. Where they are more than `usual`, fewer blocks split the keys, as
  /// the GPU is full anyway. So a long prompt's partials are not the tiling's split times its
  /// result.
  Partials allocate_partials(Emitter& emitter, Expr tiles, const Bindings& usual) const;
  std::string pass_partials(Instantiation& text, const Partials& partials) const;
  /// Adds the kernel that merges them, whose Config also gets `constants`.
  void merge(Emitter& emitter, const Partials& partials, std::vector<Constant> constants) const;

 private:
  [[nodiscard]] Expr lines() const { return type_.shape[0] * type_.shape[1] * type_.shape[2]; }

  Value anchor_;
  Type type_;
  AttentionTiling tiling_;
  std::optional<Epilogue> epilogue_;  ///< None for float64, or with no columns.
  Order order_ = Order::tokens_outside;
};

}  // namespace cupola::cuda
