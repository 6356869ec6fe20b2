// A routed product as the kernels of experts/. The sizes of a call decide which of them have any
// blocks: few rows need no sorting, and many rows for each expert take larger tiles than usual.

#include <algorithm>
#include <cmath>

#include "cuda/backend.h"
#include "cuda/jit/epilogue.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/common/factors.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kFewRows = 32, kShareBytes = 24;  // As in kernels/experts/routing.cuh.
constexpr int kSortingThreads = 512;

struct Tiling {
  int rows, columns;
  int step_bytes;  ///< Of the depth.
  int warps_down, warps_across;
  int stages;
  bool warpgroups = false;  ///< By wgmma, in which a warp has 16 rows.

  [[nodiscard]] int threads() const { return 32 * warps_down * warps_across; }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tiling, rows, columns, step_bytes, warps_down, warps_across,
                                   stages, warpgroups)

/// By their rows. The narrow ones spread a few experts' weights over all the multiprocessors.
constexpr auto kTilings = std::to_array<Tiling>({{16, 32, 256, 1, 2, 4},
                                                 {16, 64, 256, 1, 4, 4},
                                                 {16, 32, 512, 1, 2, 4},
                                                 {16, 16, 512, 1, 1, 3},
                                                 {32, 64, 256, 1, 4, 4},
                                                 {32, 128, 128, 1, 4, 4},
                                                 {64, 128, 128, 2, 2, 4},
                                                 {128, 128, 128, 2, 4, 3},
                                                 {128, 128, 128, 2, 2, 3},
                                                 {64, 128, 128, 4, 1, 3, true},
                                                 {64, 256, 128, 4, 1, 5, true},
                                                 {128, 128, 128, 8, 1, 3, true},
                                                 {128, 128, 128, 8, 1, 6, true},
                                                 {128, 256, 128, 8, 1, 4, true}});

/// 1 if `size` is over `bound`, and else 0.
Expr exceeds(Expr size, Expr bound) { return min(max(size - bound, 0), 1); }

/// The anchor's operands, as the kernels read them.
class Routed {
 public:
  Routed(const Problem& problem, Emitter& emitter)
      : problem_(problem),
        emitter_(emitter),
        b_(emitter.builder()),
        node_(problem.region.graph[problem.region.anchors()[0]]),
        dtype_(node_.type.dtype),
        chunk_(chunk_of(dtype_)),
        rows_(node_.type.shape[0]),
        width_(node_.type.shape[1].value()),
        experts_(b_.shape(node_.operands[1])[0].value()),
        depth_(b_.shape(node_.operands[1])[2].value()),
        input_(b_.reshape(node_.operands[0], {1, rows_, depth_})),
        weights_(node_.operands[1]),
        ids_(b_.reshape(node_.operands[2], {1, rows_, 1})),
        is_transposed_(atom_for(node_)->transposes && !lies_in_chunks(weights_) &&
                       lies_in_chunks(b_.transpose(weights_))) {
    if (is_transposed_) weights_ = b_.transpose(weights_);
  }

  /// With as many of its stages as there is room for, if that is enough.
  [[nodiscard]] std::optional<Tiling> fitted(Tiling tiling) const {
    if (tiling.warpgroups &&
        (!hardware_of(problem_.target).has.wgmma || !is_half(dtype_) || is_transposed_)) {
      return std::nullopt;
    }
    tiling.stages = most_that_fit(tiling.stages, problem_.target.shared_bytes, [&](int stages) {
      return layout(
          {tiling.rows, tiling.columns, tiling.step_bytes, 1, 1, stages, tiling.warpgroups});
    });
    return tiling.stages > 1 ? std::optional(tiling) : std::nullopt;
  }

  /// For rows that pick their experts at random.
  [[nodiscard]] double microseconds(const Tiling& tiling) const {
    constexpr double kCacheSpeedup = 2;
    const double share_of_peak = tiling.warpgroups ? 0.7 : 0.5;
    const Rates& rates = hardware_of(problem_.target).rates;
    const double rows = std::max<double>(static_cast<double>(rows_.evaluate(problem_.usual)), 1);
    const auto experts = static_cast<double>(experts_);
    const double chosen = experts * (1 - std::pow(1 - 1 / experts, rows)), each = rows / chosen;
    const double most = std::min(each + std::sqrt(each), rows);
    const double tiles = chosen * std::max(1., most / tiling.rows + 0.5) *
                         static_cast<double>(tiles_over(width_, tiling.columns));
    const double line = static_cast<double>(depth_ * size_of(dtype_));
    const double bandwidth = rates.bytes_a_microsecond;
    // In the time of one multiprocessor.
    const double memory = chosen * static_cast<double>(width_) * line / bandwidth;
    const double cache = tiles * (tiling.columns + std::min<double>(most, tiling.rows)) * line /
                         (kCacheSpeedup * bandwidth);
    const double arithmetic = tiles * 2 * tiling.rows * tiling.columns *
                              static_cast<double>(depth_) /
                              (share_of_peak * (rates.*atom_for(node_)->rate) * rates.megahertz);
    // A multiprocessor that has the memory to itself gets up to twice its share.
    const double all = problem_.target.multiprocessors;
    const double busy = std::clamp(tiles * std::min(1., tiling.threads() / 64.), all / 2, all);
    return kLaunchMicroseconds / 2 + std::max({memory, cache, arithmetic}) / busy;
  }

  void build(const Json& config) {
    if (!lies_in_chunks(input_)) {
      input_ = b_.pad(input_, {1, rows_, round_up(depth_, chunk_)});
      emitter_.dense(input_);
    }
    const Tiling usual = config;
    Tiling large = usual;
    for (const Tiling& tiling : kTilings) {
      if (std::pair(tiling.rows, tiling.warpgroups) > std::pair(large.rows, large.warpgroups))
        large = fitted(tiling).value_or(large);
    }
    const int64_t most_usual =
        std::max(rows_.evaluate(problem_.usual) * 2, experts_ * large.rows / 2);
    const Expr is_large = large.rows > usual.rows ? exceeds(rows_, most_usual) : 0;
    const Expr is_sorted = exceeds(rows_, kFewRows), is_usual = 1 - is_large;
    const auto shares_of = [&](const Tiling& tiling) {
      return (1 - is_sorted) * rows_ + is_sorted * (experts_ + 1 + rows_ / tiling.rows);
    };
    if (is_sorted != 0) {
      sorted_ = emitter_.scratch(rows_ * size_of(DType::i64));
      shares_ = emitter_.scratch((experts_ + 1 + rows_ / usual.rows) * kShareBytes);
      sort_rows(is_sorted * (experts_ + 1), is_usual * usual.rows + is_large * large.rows);
    }
    const Epilogue after =
        Epilogue::storing(emitter_, {problem_.region.graph.outputs, 1, 1, rows_, width_}, 2);
    multiply(usual, is_usual * shares_of(usual), after, config);
    if (is_large != 0) multiply(large, is_large * shares_of(large), after, config);
  }

 private:
  [[nodiscard]] bool lies_in_chunks(Value factor) const {
    return is_in_memory(lower_factor(emitter_, factor, chunk_));
  }

  [[nodiscard]] int step_of(const Tiling& tiling) const {
    return tiling.step_bytes / static_cast<int>(size_of(dtype_));
  }

  [[nodiscard]] SharedLayout layout(const Tiling& tiling) const {
    const int step = step_of(tiling);
    const auto tile = [&](int rows) {
      return tiling.warpgroups ? SharedType::stage(rows) : SharedType::tile(dtype_, rows, step);
    };
    const SharedType right =
        is_transposed_ ? SharedType::tile(dtype_, step, tiling.columns) : tile(tiling.columns);
    return {{{"left", tile(tiling.rows), tiling.stages},
             {"right", right, tiling.stages},
             {"listed", SharedType::of(DType::i64), tiling.rows}}};
  }

  std::string print_ids(Instantiation& text) const {
    return print_factor(text, "Ids", lower_factor(emitter_, ids_, 1), {.may_copy = false});
  }

  void sort_rows(Expr blocks, Expr tile_rows) {
    Instantiation text(emitter_);
    text.include("core/scalar.cuh");
    text.include("experts/routing.cuh");
    text.describe("routed", "rows by expert");
    text.config(dtype_, {{"kExperts", experts_}, {"kThreads", kSortingThreads}}, {});
    const std::string ids = print_ids(text);
    const std::string sorted = text.pointer("i64", sorted_.value());
    const std::string shares = text.pointer("Share", shares_.value());
    const std::string rows = text.size(rows_), each = text.size(tile_rows);
    Writer& out = text.out();
    std::move(text).launch(blocks, {kSortingThreads, 0}, [&] {
      out.line("sort_rows<Config>({}, {}, {}, blockIdx.x, {}, {});", ids, sorted, shares, rows,
               each);
    });
  }

  void multiply(const Tiling& tiling, Expr shares, const Epilogue& after, const Json& config) {
    const SharedLayout shared = layout(tiling);
    Instantiation text(emitter_);
    text.include("experts/product.cuh");
    text.config(
        *atom_for(node_),
        {{"kExperts", experts_},
         {"kWidth", width_},
         {"kDepth", depth_},
         {"kIsTransposed", is_transposed_},
         {"kRows", tiling.rows},
         {"kColumns", tiling.columns},
         {"kStep", step_of(tiling)},
         {"kStages", tiling.stages},
         {"kWarpsDown", tiling.warps_down},
         {"kWarpsAcross", tiling.warps_across},
         {"kWarpgroups", tiling.warpgroups},
         {"kThreads", tiling.threads()}},
        shared,
        tiling.warpgroups ? std::vector<Wgmma>{{.columns = tiling.columns}} : std::vector<Wgmma>());
    const std::string ids = print_ids(text);
    const std::string input = print_factor(text, "Input", lower_factor(emitter_, input_, chunk_));
    const std::string weights =
        print_factor(text, "Weights", lower_factor(emitter_, weights_, chunk_));
    const std::string epilogue = after.print(text, "Epilogue");
    const std::string sorted = sorted_ ? text.pointer("const i64", *sorted_) : "nullptr";
    const std::string table = shares_ ? text.pointer("const Share", *shares_) : "nullptr";
    const std::string fault = text.pointer("i32", {Operand::Space::fault});
    const std::string rows = text.size(rows_), count = text.given(shares);
    const std::string trigger = text.trigger(config);

    Footprint footprint{tiling.threads(), shared.bytes()};
    footprint.resident = std::min(2, blocks_fitting(shared.bytes(), problem_.target));
    Writer& out = text.out();
    std::move(text).launch(shares * tiles_over(width_, tiling.columns), footprint, [&] {
      out.line("const Routing<Config, Ids> routing{{{}, {}, {}, {}}};", ids, sorted, table, rows);
      out.line("experts::multiply(routing, {}, {}, {}, {}, {}, {}, {});", input, weights, epilogue,
               fault, kOwnTile, count, trigger);
    });
  }

  const Problem& problem_;
  Emitter& emitter_;
  Builder& b_;
  const Node& node_;
  DType dtype_;
  int64_t chunk_;
  Expr rows_;
  int64_t width_, experts_, depth_;
  Value input_, weights_, ids_;
  bool is_transposed_;
  std::optional<Operand> sorted_, shares_;
};

std::vector<Proposal> propose(const Problem& problem) {
  constexpr double kFarSlower = 1.5;
  const std::optional<Value> anchor = problem.region.anchor(Op::routed);
  if (!anchor) return {};
  const Graph& graph = problem.region.graph;
  const Node& node = graph[*anchor];
  if (!atom_for(node) || !has_atom(problem.target, node.type.dtype) ||
      !std::ranges::all_of(graph[node.operands[1]].type.shape, &Expr::is_constant)) {
    return {};
  }
  Emitter scratch(backend(), problem);
  const Routed routed(problem, scratch);
  std::vector<Proposal> proposals;
  const int64_t rows = node.type.shape[0].evaluate(problem.usual);
  for (const Tiling& wanted : kTilings) {
    if (wanted.rows > kTilings[0].rows && wanted.rows >= 2 * rows) break;
    if (const auto tiling = routed.fitted(wanted))
      proposals.push_back({*tiling, routed.microseconds(*tiling)});
  }
  const double best = std::ranges::min(proposals, {}, &Proposal::microseconds).microseconds;
  std::erase_if(proposals, [&](const Proposal& x) { return x.microseconds > kFarSlower * best; });
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  Routed(problem, emitter).build(config);
}

}  // namespace

const Tactic kRouted{.name = "routed", .propose = propose, .build = build, .triggers = kTriggers};

}  // namespace cupola::cuda
