#pragma once

// How an attention is divided among blocks and warps, and which divisions are worth timing.

#include <functional>

#include "cuda/jit/roles.h"
#include "cuda/tactics/attention/quantized.h"
#include "cuda/tactics/common/cost.h"
#include "plan/tactic.h"

namespace cupola::cuda {

/// What varies among the kernels for one attention. kernels/attention/ gives the meanings.
struct AttentionTiling {
  enum class Form : uint8_t { fma, mma, wgmma };

  Form form;
  int queries, keys, columns;  ///< A block's.
  int query_warps, key_warps = 1;
  int depth_step = 0;              ///< For fma only.
  int query_slots = 0, slots = 0;  ///< For wgmma only.
  int resident_blocks = 1;         ///< How many must fit in a multiprocessor's registers together.
  int packed = 1, split = 1;       ///< These three are not for wgmma.
  bool skips = false;
  bool ranged = false;
  /// For mma with few queries only. A kernel that fetches ahead also triggers on entry.
  int ahead = 0, stages = 1;
  bool is_cluster = false;  ///< Whether the blocks that split the keys merge their own results.

  /// For wgmma only.
  [[nodiscard]] Roles roles() const {
    return {.warpgroups = query_warps / 4, .ping_pong = query_warps > 4};
  }
  [[nodiscard]] int threads() const {
    return form == Form::wgmma ? roles().threads() : 32 * query_warps * key_warps;
  }
  /// For queries and keys of `dtype`.
  [[nodiscard]] SharedLayout shared(DType dtype, int depth) const;
};
NLOHMANN_JSON_SERIALIZE_ENUM(AttentionTiling::Form, {{AttentionTiling::Form::fma, "fma"},
                                                     {AttentionTiling::Form::mma, "mma"},
                                                     {AttentionTiling::Form::wgmma, "wgmma"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AttentionTiling, form, queries, keys, columns, query_warps,
                                   key_warps, depth_step, query_slots, slots, resident_blocks,
                                   packed, split, skips, ranged, ahead, stages, is_cluster)

/// The wgmma form holds its operands in panels this wide.
constexpr int kPanelColumns = 64;

/// How a kernel reads its boolean mask, or its bias.
struct MaskLayout {
  int bytes = 0;                           ///< Of an element, or 0 if there is none.
  bool by_head = false, by_query = false;  ///< Whether it differs between those.
  int run = 1;                             ///< How many elements a load takes.

  /// Whether it differs between the rows of a block, which has `packed` heads.
  [[nodiscard]] bool varies(int packed) const { return by_query || (by_head && packed > 1); }
};

/// What the functor of scorer.h takes of a thread.
struct ScorerCost {
  double instructions = 0;  ///< For each score.
  int registers = 0, row_registers = 0;
};

struct MaskLayouts {
  MaskLayout mask, bias;
  std::function<ScorerCost(const AttentionTiling&)> scorer = [](const AttentionTiling&) {
    return ScorerCost{};
  };
};

/// Tilings for an attention node of the problem. The first has no need of tensor cores, and splits
/// no keys.
std::vector<Proposal> propose_tilings(const Problem& problem, const Node& node,
                                      const MaskLayouts& masks,
                                      const std::optional<QuantizedHeads>& quantized);

}  // namespace cupola::cuda
