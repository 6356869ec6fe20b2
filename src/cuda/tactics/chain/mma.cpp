// Tiles and instantiates kernels/chain/mma.cuh.

#include <algorithm>

#include "cuda/jit/named_atom.h"
#include "cuda/jit/parts.h"
#include "cuda/tactics/chain/chain.h"

namespace cupola::cuda {
namespace {

/// The kernel's header says what the fields mean.
struct Tiling {
  int warps, rows, chunk, slots = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Tiling, warps, rows, chunk, slots)

int padded(int size, int tile) { return static_cast<int>(tiles_over(size, tile)) * tile; }

/// What follows from a tiling.
struct Layout {
  const Chain& chain;
  Tiling t;
  int run = static_cast<int>(chunk_of(chain.dtype)),
      element_bytes = static_cast<int>(size_of(chain.dtype));
  int depth = padded(chain.depth, (chain.transposed_input ? 2 : 4) * run);
  int width = padded(chain.width, t.chunk), columns = padded(chain.columns, 16);
  int transposed_run = t.rows * run / 32;
  /// Of one hidden column's weights.
  int column_bytes = (chain.sums() * depth + columns) * element_bytes;

  [[nodiscard]] SharedLayout shared() const {
    const SharedType pair = SharedType::packed_pair();
    return {{{"weights", pair, t.slots > 0 ? t.slots : width / t.chunk,
              t.chunk * column_bytes / pair.bytes},
             chain.hidden.table("hidden", width),
             chain.result.table("result", columns)}};
  }

  [[nodiscard]] Footprint footprint() const { return {32 * t.warps, shared().bytes()}; }

  [[nodiscard]] bool has_registers(const Target& target) const {
    constexpr int kOthers = 44;
    const int held = t.rows * (depth * element_bytes / 4 + chain.sums() * t.chunk + columns) / 32;
    const bool holds_copies = t.slots > 0 && !hardware_of(target).has.cp_async;
    const int copies = holds_copies ? t.chunk * column_bytes / (4 * 32 * t.warps) : 0;
    return held + copies + kOthers <= Footprint{32 * t.warps, 0}.registers();
  }

  /// A tile is one warp's, which reads all the weights from shared memory.
  [[nodiscard]] Counts counts(int64_t tiles, bool is_aligned) const {
    const double weights = 1. * width * column_bytes, chunks = 1. * width / t.chunk;
    const int loads = is_aligned ? 0 : 4 * depth;  // Of single elements.
    return {.kernel = "chain/mma",
            .footprint = footprint(),
            .tiles = tiles,
            .tiles_a_block = t.warps,
            .at_once = t.warps,
            .warps = 1,
            .flops = 2 * t.rows * weights / element_bytes,
            .rate = chain.first_atom->rate,
            .shared_bytes = weights,
            .instructions =
                t.rows *
                (loads + width * chain.hidden.cost() + columns * (4 + chain.result.cost())) / 32.,
            .input_bytes = 1. * t.rows * depth * element_bytes,
            .weight_bytes = t.slots > 0 ? weights / t.warps : 0,
            .steps = chunks,
            .barriers = t.slots > 0 ? chunks : 0,
            .blocking_loads = is_aligned ? 0. : 1.,
            .results = 1. * t.rows * columns,
            .resident_bytes = t.slots > 0 ? 0 : weights};
  }
};

}  // namespace

std::vector<Proposal> propose_mma_chains(const Chain& chain, const Problem& problem,
                                         const Emitter& scratch) {
  const Target& target = problem.target;
  const bool is_aligned = is_in_memory(lower_factor(scratch, chain.input, chunk_of(chain.dtype)));
  const int least = std::max(chain.second_atom->depth, 16);
  const CostModel cost(problem);
  std::vector<Proposal> proposals;
  for (int rows : {16, 32}) {
    const int64_t tiles = chain.tiles(rows).evaluate(problem.usual);
    for (int warps : {4, 8, 12, 16}) {
      if (warps > 4 && tiles <= (warps - 4) * target.multiprocessors) break;
      for (int chunk = least; chunk <= 4 * least && chunk < chain.width + least; chunk *= 2) {
        Tiling t{warps, rows, chunk};
        const auto fits = [&] { return Layout{chain, t}.shared().bytes() <= target.shared_bytes; };
        for (int slots : {3, 2}) {
          if (!fits()) t.slots = slots;
        }
        if (!fits() || !Layout{chain, t}.has_registers(target)) continue;
        proposals.push_back(cost.estimate(Layout{chain, t}.counts(tiles, is_aligned)).propose(t));
      }
    }
  }
  return proposals;
}

void build_mma_chain(const Chain& chain, const Json& config, const Target& target,
                     Emitter& emitter) {
  const Layout layout{chain, config.get<Tiling>()};
  const Tiling& t = layout.t;
  const Footprint footprint = layout.footprint();
  Builder& b = emitter.builder();

  Instantiation text(emitter);
  text.include("chain/mma.cuh");
  text.config(*chain.first_atom,
              chain.constants({print_named_atom(text.out(), "Second", *chain.second_atom),
                               {"kPaddedDepth", layout.depth},
                               {"kRows", t.rows},
                               {"kChunk", t.chunk},
                               {"kSlots", t.slots}},
                              footprint),
              layout.shared());

  // Packed pairs are interleaved, so a lane holds four adjacent hidden columns.
  const Value first = chain.first_in_pieces(b, layout.width, 16, layout.depth);
  const Value second = for_runs_of(b, b.pad(chain.second, {layout.columns, layout.width}), 4);
  const std::vector sizes{text.size(chain.batches), text.size(chain.rows), text.direction(config)};
  const std::vector weights{
      text.pointer(
          "const u8",
          pack_pairs(emitter, chain.transposed_input ? first : for_runs_of(b, first, layout.run),
                     false)),
      text.pointer("const u8", pack_pairs(emitter, second, true)),
      print_columnwise(text, "Hidden", chain.hidden, layout.width),
      print_columnwise(text, "Result", chain.result, layout.columns)};
  const std::vector functors{
      print_factor(text, "Input",
                   lower_factor(emitter, chain.input,
                                chain.transposed_input ? layout.transposed_run : layout.run)),
      chain.print_epilogue(text, chain.transposed_result ? layout.transposed_run : 4)};

  Writer& out = text.out();
  const Expr blocks = text.persist({ceil_div(chain.tiles(t.rows), t.warps)}, target);
  std::move(text).launch(blocks, footprint, [&] {
    out.line(
        "chain::MmaBlock<Config, Input, Hidden, Result, Epilogue>({}, {{{}}}, {{{}}}).run({});",
        kOwnWorker, fmt::join(sizes, ", "), fmt::join(weights, ", "), fmt::join(functors, ", "));
  });
}

}  // namespace cupola::cuda
