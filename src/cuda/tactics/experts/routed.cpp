// A routed product as the kernels of experts/. The sizes of a call decide which of them have any
// blocks: few rows need no sorting, and many rows for each expert take larger tiles than usual.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/jit/epilogue.h"
#include "cuda/tactics/common/tensor_maps.h"
#include "cuda/tactics/experts/tiling.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kFewRows = 32, kShareBytes = 24;  // As in kernels/experts/routing.cuh.
constexpr int kSortingThreads = 512, kMmaRows = 16;

/// 1 if `size` is over `bound`, and else 0.
Expr exceeds(Expr size, Expr bound) { return min(max(size - bound, 0), 1); }

/// The anchor's operands, as the kernels read them.
class Routed {
 public:
  Routed(const Problem& problem, Emitter& emitter)
      : problem_(problem), emitter_(emitter), b_(emitter.builder()) {
    const Node& node = problem.region.graph[problem.region.anchors()[0]];
    const Shape stack = b_.shape(node.operands[1]);
    work_ = {atom_for(node), node.type.shape[0], stack[0].value(), stack[1].value(),
             stack[2].value()};
    input_ = b_.reshape(node.operands[0], {1, work_.rows, work_.depth});
    weights_ = node.operands[1];
    ids_ = b_.reshape(node.operands[2], {1, work_.rows, 1});
    work_.is_transposed = work_.atom->transposes && !lies_in_chunks(weights_) &&
                          lies_in_chunks(b_.transpose(weights_));
    if (work_.is_transposed) weights_ = b_.transpose(weights_);
    work_.suits_tma = element_count(stack) != 0 && copyable_view(emitter, weights_);
  }

  [[nodiscard]] const RoutedWork& work() const { return work_; }

  void build(const Json& config) {
    const Expr rows = work_.rows;
    if (!lies_in_chunks(input_)) {
      input_ = b_.pad(input_, {1, rows, round_up(work_.depth, chunk())});
      emitter_.dense(input_);
    }
    // A persistent kernel takes only sorted rows, and serves any number of those.
    const RoutedTiling chosen = config;
    const std::vector<RoutedTiling> all = routed_tilings(work_, problem_.target);
    const RoutedTiling small = chosen.is_persistent() ? all.front() : chosen;
    const RoutedTiling large = chosen.is_persistent() ? chosen : all.back();
    const int64_t most_small = chosen.is_persistent() ? kFewRows
                                                      : std::max(rows.evaluate(problem_.usual) * 2,
                                                                 work_.experts * large.rows / 2);
    const Expr is_large = large.rows > small.rows ? exceeds(rows, most_small) : 0;
    const Expr is_sorted = exceeds(rows, kFewRows), is_small = 1 - is_large;
    const auto most_shares = [&](const RoutedTiling& tiling) {
      return (1 - is_sorted) * rows + is_sorted * (work_.experts + 1 + rows / tiling.rows);
    };
    if (is_sorted != 0) {
      listing_ = {emitter_.scratch(rows * size_of(DType::i64)),
                  emitter_.scratch(most_shares(small) * kShareBytes),
                  emitter_.scratch(size_of(DType::i32))};
      sort_rows(is_sorted * (work_.experts + 1), is_small * small.rows + is_large * large.rows);
    }
    // Both are lowered before either is printed, which would have the other read its results.
    const Epilogue after_small = epilogue_for(small), after_large = epilogue_for(large);
    if (is_small != 0) multiply(small, is_small * most_shares(small), after_small, config);
    if (is_large != 0) multiply(large, is_large * most_shares(large), after_large, config);
  }

 private:
  [[nodiscard]] int64_t chunk() const { return chunk_of(work_.atom->left); }

  [[nodiscard]] bool lies_in_chunks(Value factor) const {
    return is_in_memory(lower_factor(emitter_, factor, chunk()));
  }

  [[nodiscard]] Epilogue epilogue_for(const RoutedTiling& t) const {
    return Epilogue::storing(emitter_,
                             {problem_.region.graph.outputs, 1, 1, work_.rows, work_.width},
                             t.is_persistent() ? 4 : 2);
  }

  std::string print_ids(Instantiation& text) const {
    return print_factor(text, "Ids", lower_factor(emitter_, ids_, 1), {.may_copy = false});
  }

  std::string print_listing(Instantiation& text) const {
    if (!listing_) return "Listing{}";
    const auto& [rows, shares, count] = *listing_;
    const std::vector fields{text.pointer("i64", rows), text.pointer("Share", shares),
                             text.pointer("u32", count)};
    return fmt::format("Listing{{{}}}", fmt::join(fields, ", "));
  }

  void sort_rows(Expr blocks, Expr tile_rows) {
    Instantiation text(emitter_);
    text.include("experts/routing.cuh");
    text.describe("routed", "rows by expert");
    text.config(work_.atom->left, {{"kExperts", work_.experts}, {"kThreads", kSortingThreads}}, {});
    const std::vector arguments{print_ids(text), print_listing(text), text.size(work_.rows),
                                text.size(tile_rows)};
    Writer& out = text.out();
    std::move(text).launch(blocks, {kSortingThreads, 0}, [&] {
      out.line("sort_rows<Config>(blockIdx.x, {});", fmt::join(arguments, ", "));
    });
  }

  /// Prints the Config of either template.
  void configure(Instantiation& text, const RoutedTiling& t, std::vector<Constant> own) const {
    own.insert(own.end(), {{"kExperts", work_.experts},
                           {"kWidth", work_.width},
                           {"kDepth", work_.depth},
                           {"kIsTransposed", work_.is_transposed},
                           {"kRows", t.rows},
                           {"kColumns", t.columns}});
    std::vector<Wgmma> wgmmas;
    if (t.form != RoutedTiling::Form::mma)
      wgmmas.push_back({.columns = t.columns, .transposed_right = work_.is_transposed});
    text.config(*work_.atom, own, t.shared(work_), wgmmas);
  }

  void multiply(const RoutedTiling& t, Expr shares, const Epilogue& after, const Json& config) {
    Instantiation text(emitter_);
    Expr blocks = shares * tiles_over(work_.width, t.columns);
    Footprint footprint{t.threads(), t.shared(work_).bytes()};
    const std::string call = t.is_persistent() ? print_persistent(text, t) : print_tiled(text, t);
    if (t.is_persistent()) {
      blocks = text.persist({blocks}, problem_.target);
    } else {
      footprint.resident = std::min(2, blocks_fitting(footprint.shared_bytes, problem_.target));
    }
    const std::vector arguments{
        print_factor(text, "Input", lower_factor(emitter_, input_, chunk())),
        after.print(text, "Epilogue"), text.pointer("i32", {Operand::Space::fault}),
        text.trigger(config)};
    Writer& out = text.out();
    std::move(text).launch(blocks, footprint,
                           [&] { out.line("{}, {});", call, fmt::join(arguments, ", ")); });
  }

  // These two return a call, up to the arguments that the templates have in common.

  std::string print_tiled(Instantiation& text, const RoutedTiling& t) {
    text.include("experts/product.cuh");
    configure(text, t,
              {{"kStep", t.step(work_)},
               {"kStages", t.stages},
               {"kWarpsDown", t.warps_down},
               {"kWarpsAcross", t.warps_across},
               {"kWarpgroups", t.form == RoutedTiling::Form::wgmma},
               {"kThreads", t.threads()}});
    const std::vector routing{print_ids(text), print_listing(text), text.size(work_.rows)};
    return fmt::format("experts::multiply({}, Routing<Config, Ids>{{{}}}, {}", kOwnTile,
                       fmt::join(routing, ", "),
                       print_factor(text, "Weights", lower_factor(emitter_, weights_, chunk())));
  }

  std::string print_persistent(Instantiation& text, const RoutedTiling& t) {
    text.include("experts/persistent.cuh");
    configure(text, t, t.roles().constants({}));
    const std::string listing = print_listing(text);
    const int step = t.step(work_);
    return fmt::format("experts::Block<Config, Input, Epilogue>({}, {}).run({}", kOwnWorker,
                       listing,
                       map_boxes(text, copyable_view(emitter_, weights_).value(), b_.type(weights_),
                                 {work_.is_transposed ? step : t.columns, step}));
  }

  const Problem& problem_;
  Emitter& emitter_;
  Builder& b_;
  RoutedWork work_ = {};
  Value input_ = 0, weights_ = 0, ids_ = 0;
  std::optional<std::array<Operand, 3>> listing_;  ///< The members of a Listing.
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
  const RoutedWork work = Routed(problem, scratch).work();
  std::vector<Proposal> proposals;
  const int64_t rows = work.rows.evaluate(problem.usual);
  for (const RoutedTiling& t : routed_tilings(work, problem.target)) {
    if (t.rows == kMmaRows || t.rows < 2 * rows)
      proposals.push_back({t, t.microseconds(work, problem)});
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
