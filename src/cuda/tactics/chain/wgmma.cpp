// Tiles and instantiates kernels/chain/wgmma.cuh.

#include <algorithm>

#include "cuda/jit/named_atom.h"
#include "cuda/jit/parts.h"
#include "cuda/jit/roles.h"
#include "cuda/tactics/chain/chain.h"
#include "cuda/tactics/common/tensor_maps.h"

namespace cupola::cuda {
namespace {

constexpr int kTileRows = 64;
constexpr int kWidestPart = 128, kMostSlots = 8;
/// Beyond this many, the estimate of registers leaves too little for error.
constexpr int kMostRegisters = 232;

/// The kernel's header says what the fields mean.
struct Tiling {
  int warpgroups, piece, pieces, part, stages = 1, slots = 0;
  bool ping_pong = false;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tiling, warpgroups, piece, pieces, part, stages, slots,
                                   ping_pong)

int over(int size, int tile) { return static_cast<int>(tiles_over(size, tile)); }

/// How many adjacent columns of the result a lane stores, if they do not go through panels.
int lane_columns(const Chain& chain) {
  if (!is_narrow(chain.dtype)) return 0;
  return chain.columns % 32 == 0 || chain.columns > kWidestPart ? 8 : 4;
}

/// What follows from a tiling.
struct Layout {
  const Chain& chain;
  Tiling t;
  int step = kStepBytes / static_cast<int>(size_of(chain.dtype));
  int chunk = t.piece * t.pieces, chunks = over(chain.width, chunk),
      parts = over(chain.columns, t.part);
  int first_width = chain.sums() * t.piece;
  int first_steps = over(chain.depth, step), second_steps = over(chunk, step);
  bool holds_input = chain.transposed_input && !chain.first_atom->transposes;

  /// Of a chunk's weights, in rows of a stage.
  int chunk_rows = t.pieces * first_steps * first_width + parts * second_steps * t.part;

  [[nodiscard]] Roles roles() const { return {t.warpgroups, t.ping_pong, t.slots > 0 ? 4 : 0}; }

  [[nodiscard]] SharedLayout shared() const {
    const SharedType panel = SharedType::stage(kTileRows);
    return {{t.slots > 0
                 ? SharedArray{"weights", SharedType::stage(std::max(first_width, t.part)), t.slots}
                 : SharedArray{"weights", SharedType::stage(8), chunks, chunk_rows / 8},
             {"inputs", panel, t.warpgroups, t.stages, first_steps},
             {"results", panel, t.warpgroups, lane_columns(chain) > 0 ? 0 : 2},
             chain.hidden.table("hidden", chunks * chunk),
             chain.result.table("result", parts * t.part),
             {"ring", SharedType::ring(std::max(t.slots, 1))},
             {"landed", SharedType::barrier(), t.warpgroups, t.stages}}};
  }

  [[nodiscard]] Footprint footprint() const { return {roles().threads(), shared().bytes()}; }

  [[nodiscard]] bool has_registers() const {
    constexpr int kOthers = 32;
    const int input = holds_input ? over(chain.depth, 8) * 4 : 0, activated = t.piece * 16 / step;
    // Sums that are promoted take a second set of registers, unless one step makes them.
    const bool promotes = chain.first_atom->promotes;
    const int first = first_width / 2 * (promotes && first_steps > 1 ? 2 : 1);
    const int part = promotes && (chunks > 1 || second_steps > 1) ? t.part / 2 : 0;
    const int storing = lane_columns(chain) > 0 ? 40 : 0;
    const int summing = input + (t.pieces - 1) * activated + first;
    const int needed =
        chunks == 1
            ? std::max(summing, t.pieces * activated + t.part / 2 + std::max(part, storing))
            : std::max({summing, part > 0 ? activated + part : 0, storing}) + parts * t.part / 2;
    return needed + kOthers <= std::min(roles().registers(), kMostRegisters) &&
           footprint().admits_wgmma(first_width);
  }

  /// A tile is one warpgroup's.
  [[nodiscard]] Counts counts(int64_t tiles) const {
    const Atom& atom = *chain.first_atom;
    const double first = chunks * t.pieces * over(chain.depth, atom.depth),
                 second = chunks * parts * over(chunk, atom.depth);
    const double weights = 1. * chunks * chunk_rows * kStepBytes;
    const double slabs = chunks * (t.pieces * first_steps + parts * second_steps);
    const bool streams = t.slots > 0;
    return {.kernel = "chain/wgmma",
            .footprint = footprint(),
            .tiles = tiles,
            .tiles_a_block = t.warpgroups,
            .at_once = t.warpgroups,
            .warps = 4,
            .flops = 2. * kTileRows * atom.depth * (first * first_width + second * t.part),
            .rate = atom.rate,
            .shared_bytes =
                32 * (first * (first_width + (holds_input ? 0 : kTileRows)) + second * t.part),
            .instructions = (chunks * chunk * chain.hidden.cost() +
                             parts * t.part * (3 + chain.result.cost())) /
                            2.,
            .overlaps = !streams || t.ping_pong,
            .input_bytes = 1. * first_steps * kTileRows * kStepBytes,
            .weight_bytes = streams ? weights / t.warpgroups : 0,
            .steps = streams ? slabs : 0,
            .barriers = 1. * chunks * (t.pieces + parts),
            .refills = streams ? slabs * t.warpgroups / t.slots : 0,
            .blocking_loads = t.stages == 1 ? 1. : 0.,
            .results = 1. * kTileRows * parts * t.part,
            .resident_bytes = streams ? 0 : weights};
  }
};

/// The ways to divide the hidden and the result's columns.
std::vector<Tiling> divisions(const Chain& chain, int warpgroups) {
  const int group = 4 * lane_columns(chain), step = std::max(chain.second_atom->depth, 16);
  const int box = group > 0 ? group : kStepBytes / static_cast<int>(size_of(chain.dtype));
  const int unit = chain.columns <= kWidestPart ? std::max(group, 8) : box;
  const int part = over(balanced(chain.columns, kWidestPart), unit) * unit;
  std::set<int> pieces;
  for (int most : {32, 64, 128, 256}) {
    const int piece = balanced(chain.width, most / chain.sums());
    const int whole = piece == chain.width && group == 0 ? 8 : step;
    pieces.insert(over(piece, whole) * whole);
  }
  std::vector<Tiling> all;
  for (int piece : pieces) {
    all.push_back({warpgroups, piece, over(chain.width, piece), part});
    if (piece < chain.width) all.push_back({warpgroups, piece, 1, part});
  }
  return all;
}

/// Keeps the weights in shared memory if they fit, and otherwise gives them all the room there is.
std::optional<Tiling> with_weights(const Chain& chain, Tiling t, const Target& target) {
  if (Layout{chain, t}.shared().bytes() > target.shared_bytes) {
    t.slots = most_that_fit(kMostSlots, target.shared_bytes,
                            [&](int slots) { return t.slots = slots, Layout{chain, t}.shared(); });
    if (t.slots < 3) return std::nullopt;
  }
  return Layout{chain, t}.has_registers() ? std::optional(t) : std::nullopt;
}

/// TMA needs aligned lines. If the input has none, it gets a copy that does.
std::string map_input(Instantiation& text, const Chain& chain, const Ints& box) {
  Emitter& emitter = text.emitter();
  const Type type = emitter.builder().type(chain.input);
  if (const auto view = copyable_view(emitter, chain.input))
    return map_boxes(text, *view, type, box);
  Shape padded = type.shape;
  padded.back() = round_up(padded.back(), chunk_of(chain.dtype));
  return map_boxes(
      text, {emitter.dense(emitter.builder().pad(chain.input, padded)), dense_strides(padded)},
      type, box);
}

std::string map_weights(Instantiation& text, Value weights, const Ints& box) {
  const Type type = text.emitter().builder().type(weights);
  return map_boxes(text, {text.emitter().dense(weights), dense_strides(type.shape)}, type, box);
}

/// The second layer's weights [columns, width], in the order of the sums that a lane holds.
Value second_weights(Builder& b, const Chain& chain, int width) {
  const int run = lane_columns(chain);
  const Expr columns = round_up(chain.columns, std::max(4 * run, 1));
  const Value weights = for_runs_of(b, b.pad(chain.second, {columns, width}), 2);
  if (run == 0) return weights;
  const Value digits = b.reshape(weights, {columns / (4 * run), 4, run / 2, 2, width});
  return b.reshape(b.permute(digits, {0, 2, 1, 3, 4}), {columns, width});
}

/// Whether the one output is the finished result as it is, in aligned lines.
bool is_copied_out(const Chain& chain, const Graph& graph) {
  const auto moves = [](const Node& n) {
    return n.op == Op::copy || n.op == Op::permute || n.op == Op::reshape;
  };
  return lane_columns(chain) == 0 && chain.outputs.size() == 1 &&
         look_through(graph, chain.outputs[0], moves) ==
             look_through(graph, chain.finished, moves) &&
         is_multiple(chain.transposed_result ? chain.rows : chain.columns, chunk_of(chain.dtype));
}

}  // namespace

std::vector<Proposal> propose_wgmma_chains(const Chain& chain, const Problem& problem,
                                           Emitter& scratch) {
  const int64_t tiles = chain.tiles(kTileRows).evaluate(problem.usual);
  const int multiprocessors = problem.target.multiprocessors;
  const bool is_copyable = copyable_view(scratch, chain.input).has_value();
  const CostModel cost(problem);
  std::vector<Proposal> proposals;
  const auto offer = [&](const Tiling& t) {
    Counts counts = Layout{chain, t}.counts(tiles);
    if (!is_copyable) counts.copied_bytes = chain.input_bytes(problem.usual);
    proposals.push_back(cost.estimate(counts).propose(t));
  };
  const int most_warpgroups = tiles <= multiprocessors ? 1 : 3;
  for (int warpgroups = tiles <= 3 * multiprocessors ? 1 : 2; warpgroups <= most_warpgroups;
       ++warpgroups) {
    for (Tiling division : divisions(chain, warpgroups)) {
      for (; division.stages <= (tiles > warpgroups * multiprocessors ? 2 : 1); ++division.stages) {
        std::optional<Tiling> t = with_weights(chain, division, problem.target);
        if (!t) continue;
        offer(*t);

        // A warpgroup's whole product must fit the slots, as the next cannot free them before its
        // turn.
        const Layout layout{chain, *t};
        t->ping_pong =
            warpgroups > 1 && t->slots >= std::max(layout.first_steps, layout.second_steps);
        if (t->ping_pong) offer(*t);
      }
    }
  }
  return proposals;
}

void build_wgmma_chain(const Chain& chain, const Json& config, const Target& target,
                       Emitter& emitter) {
  const Layout layout{chain, config.get<Tiling>()};
  const Tiling& t = layout.t;
  const Footprint footprint = layout.footprint();
  Builder& b = emitter.builder();

  Instantiation text(emitter);
  text.include("chain/wgmma.cuh");
  const bool held = layout.holds_input, transposed = chain.transposed_input && !held;
  const Constant second_product =
      print_named_atom(text.out(), "Second", *chain.second_atom,
                       {{"start", t.part, true, false, false, true}, {"add", t.part, true}});
  text.config(*chain.first_atom,
              chain.constants(layout.roles().constants({second_product,
                                                        {"kLaneColumns", lane_columns(chain)},
                                                        {"kPiece", t.piece},
                                                        {"kPieces", t.pieces},
                                                        {"kPart", t.part},
                                                        {"kParts", layout.parts},
                                                        {"kStages", t.stages},
                                                        {"kSlots", t.slots}}),
                              footprint),
              layout.shared(),
              {{"start_first", layout.first_width, held, transposed, false, true},
               {"first", layout.first_width, held, transposed}});

  // In registers a lane holds pairs of columns, which only for 16 bits is the tensor cores' order.
  const int width = layout.chunks * layout.chunk;
  const Value first = chain.first_in_pieces(
      b, width, t.piece, round_up(chain.depth, std::max<int64_t>(chunk_of(chain.dtype), 8)));
  const Value second = second_weights(b, chain, width);
  const auto box = [&](bool is_transposed) {
    return Ints{is_transposed ? layout.step : kTileRows, layout.step};
  };
  const std::vector sizes{text.size(chain.batches), text.size(chain.rows), text.direction(config)};
  const std::vector maps{
      map_input(text, chain, box(chain.transposed_input)),
      map_weights(text, held ? for_runs_of(b, first, 2) : first, {layout.first_width, layout.step}),
      map_weights(text, second, {t.part, layout.step})};
  const std::vector constants{
      print_columnwise(text, "Hidden", chain.hidden, width),
      print_columnwise(text, "Result", chain.result, layout.parts * t.part)};
  const bool is_copied = is_copied_out(chain, b.graph());
  const Shape result = chain.transposed_result ? Shape{chain.batches, chain.columns, chain.rows}
                                               : Shape{chain.batches, chain.rows, chain.columns};
  const std::string store =
      is_copied ? map_stores(text, emitter.result(chain.outputs[0]), {chain.dtype, result},
                             box(chain.transposed_result))
                : chain.print_epilogue(
                      text, lane_columns(chain) > 0 ? lane_columns(chain) : chunk_of(chain.dtype));

  Writer& out = text.out();
  const Expr blocks = text.persist({ceil_div(chain.tiles(kTileRows), t.warpgroups)}, target);
  std::move(text).launch(blocks, footprint, [&] {
    out.line("chain::WgmmaBlock<Config, Hidden, Result, {}>({}, {{{}}}, {{{}}}, {}).run({});",
             is_copied ? "TensorMap" : "Epilogue", kOwnWorker, fmt::join(sizes, ", "),
             fmt::join(maps, ", "), store, fmt::join(constants, ", "));
  });
}

}  // namespace cupola::cuda
