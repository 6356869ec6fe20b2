// Two matmuls by weights, with the scalar work between and after them, as one kernel that
// instantiates kernels/chain.cuh. A third region may transpose the result.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/jit/parts.h"
#include "cuda/tactics/maps.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

constexpr int kTileRows = 64, kStepDepth = 64, kStepBytes = 128, kMostColumns = 256;

struct Chain : Perceptron {
  Value result;  ///< The second anchor.
  Expr batches = 1, rows = 0;
  Emitter::Strided input = {};  ///< [batches, rows, depth]
  bool turns_input = false, turns_result = false;
  int vector_bytes = 16;  ///< Room for the short weights, in case both functors read each.

  [[nodiscard]] int tile_columns() const { return (columns + 15) / 16 * 16; }
  [[nodiscard]] Expr tiles() const { return batches * ceil_div(rows, kTileRows); }
};

/// A config of kernels/chain.cuh, which says what the fields mean.
struct ChainTiling {
  int crews, chunk, stages, slots;

  [[nodiscard]] int shared_bytes(const Chain& chain) const {
    const auto steps = [](int depth) { return static_cast<int>(tiles_over(depth, kStepDepth)); };
    const int slot = std::max(steps(chain.depth) * chunk, steps(chunk) * chain.tile_columns());
    const int turning = (chain.turns_result ? 4 * crews : 1) * 16 * 20 * 4;
    return (slots * slot + crews * stages * steps(chain.depth) * kTileRows) * kStepBytes + turning +
           chain.vector_bytes + 16 * (slots + crews * stages + 1);
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ChainTiling, crews, chunk, stages, slots)

/// Whether all that the outputs read of `result` is the same element, with the last two axes
/// swapped.
bool is_turned(const Emitter& emitter, const Values& outputs, Value result) {
  const Shape& shape = emitter.graph()[result].type.shape;
  if (shape.size() < 2) return false;
  Shape turned = shape;
  std::swap(turned[turned.size() - 2], turned.back());
  const auto [graph, leaves] = emitter.remainder(outputs, {result});
  const auto is_head = [](const Node& n) {
    return n.op == Op::reduce || category(n.op) == Category::anchor;
  };
  if (std::ranges::any_of(graph.nodes, is_head) ||
      std::ranges::any_of(graph.outputs,
                          [&, &graph = graph](Value v) { return graph[v].type.shape != turned; })) {
    return false;
  }
  const Program program = lower(graph);
  Shape at = unflatten(program.row, turned);
  std::swap(at[at.size() - 2], at.back());
  return std::ranges::all_of(program.code, [&, &leaves = leaves](const Instruction& x) {
    return x.kind != Instruction::Kind::load || leaves[x.buffer] != result ||
           (x.guards.empty() && x.position == flatten(at, shape));
  });
}

/// Finds the input as one matrix, or else as a batch of them, with either axis contiguous.
bool place_input(Chain& chain, Value x, Emitter& emitter) {
  Builder& b = emitter.builder();
  const std::span<const Expr> shape = b.shape(x);
  for (size_t row_axes : {shape.size() - 1, size_t{1}}) {
    if (row_axes > 1 && chain.turns_result) continue;
    const auto outer = shape.first(shape.size() - 1);
    chain.batches = element_count(outer.first(outer.size() - row_axes));
    chain.rows = element_count(outer.last(row_axes));
    const Value matrices = b.reshape(x, {chain.batches, chain.rows, chain.depth});
    for (bool turned : {false, true}) {
      if (const auto view = copyable_view(emitter, turned ? b.transpose(matrices) : matrices)) {
        chain.input = *view;
        chain.turns_input = turned;
        return true;
      }
    }
  }
  return false;
}

std::optional<Chain> find_chain(const Region& region, Emitter& emitter) {
  Builder& b = emitter.builder();
  const std::optional<Perceptron> layers = as_perceptron(emitter, region.anchors());
  if (!layers || !is_half(b.dtype(layers->hidden)) ||
      std::ranges::count(region.graph.nodes, Op::reduce, &Node::op) > 0) {
    return std::nullopt;
  }
  const Values anchors = region.anchors();
  const Values& outputs = region.graph.outputs;
  Chain chain{*layers, anchors[1]};
  for (Value input : region.graph.inputs) {
    const Expr bytes = b.type(input).bytes();
    if (emitter.is_weight(input) && bytes.value() <= kLongestVector) {
      chain.vector_bytes += 2 * static_cast<int>(round_up(bytes, kAlignment).value());
    }
  }
  chain.turns_result = is_turned(emitter, outputs, chain.result);
  if (chain.columns > kMostColumns || !place_input(chain, b[anchors[0]].operands[0], emitter)) {
    return std::nullopt;
  }
  const bool can_store = chain.turns_result
                             ? b.shape(outputs[0]).back() == chain.rows &&
                                   is_multiple(chain.rows, 8) && is_half(b.dtype(outputs[0]))
                             : ends_in(emitter, outputs, chain.result);
  return can_store ? std::optional(chain) : std::nullopt;
}

double estimate(const Chain& chain, const ChainTiling& t, const Problem& problem) {
  const auto chunks = static_cast<double>(tiles_over(chain.width, t.chunk));
  const int64_t groups = tiles_over(chain.tiles().evaluate(problem.usual), t.crews);
  const auto rounds = static_cast<double>(tiles_over(groups, problem.target.multiprocessors));
  // Cycles for a tile. The crews take turns at the tensor cores, and hide each other's scalar work.
  const double first =
      static_cast<double>(tiles_over(chain.depth, 16)) * std::max(16 + t.chunk / 4., t.chunk / 2.);
  const double tensor = chunks * (first + t.chunk * chain.tile_columns() / 32.);
  const double scalar =
      chunks * (200 + t.chunk * (1 + 0.5 * chain.hidden_ops)) + 3. * chain.tile_columns();
  const double round = std::max(t.crews * std::max(tensor, scalar), tensor + scalar) +
                       0.5 * scalar + 600. / t.stages;
  return kLaunchMicroseconds + std::max(rounds * round / 1700, roofline(problem));
}

template <bool kTurnsResult>
std::vector<Proposal> propose(const Problem& problem) {
  if (problem.target.capability() != 90 || problem.region.anchors().size() != 2) return {};
  Emitter rehearsal(backend(), problem);
  const std::optional<Chain> chain = find_chain(problem.region, rehearsal);
  if (!chain || chain->turns_result != kTurnsResult) return {};

  std::vector<Proposal> proposals;
  for (int crews : {2, 3}) {
    std::set<int> chunks;
    for (int most : {32, 64, 96, 128, 256})
      chunks.insert((balanced(chain->width, most) + 15) / 16 * 16);
    for (int chunk : chunks) {
      if (chain->tile_columns() / 2 + chunk * 3 / 4 + 28 > (crews == 2 ? 232 : 160) ||
          !Footprint{128 * (crews + 1), 0}.admits_wgmma(std::max(chunk, chain->tile_columns()))) {
        continue;
      }
      for (int stages : {1, 2, 3}) {
        const auto all = static_cast<int>(2 * tiles_over(chain->width, chunk));
        ChainTiling t{crews, chunk, stages, std::min(all, 32)};
        while (t.slots > 0 && t.shared_bytes(*chain) > problem.target.shared_bytes) --t.slots;
        if (t.slots >= std::min(all, 3)) proposals.push_back({t, estimate(*chain, t, problem)});
      }
    }
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto t = config.get<ChainTiling>();
  const Chain chain = find_chain(problem.region, emitter).value();
  Builder& b = emitter.builder();
  const DType dtype = b.dtype(chain.hidden);
  const Footprint footprint{128 * (t.crews + 1), t.shared_bytes(chain)};

  Instantiation text(emitter);
  text.include("chain.cuh");
  text.config(dtype,
              {{"kDepth", chain.depth},
               {"kHidden", chain.width},
               {"kResultColumns", chain.columns},
               {"kTurnsInput", chain.turns_input},
               {"kTurnsResult", chain.turns_result},
               {"kHiddenChunk", t.chunk},
               {"kColumns", chain.tile_columns()},
               {"kCrews", t.crews},
               {"kStages", t.stages},
               {"kSlots", t.slots},
               {"kVectorBytes", chain.vector_bytes},
               {"kSplit", 1},
               {"kDepthCrews", 1},
               {"kThreads", footprint.threads},
               {"kSharedBytes", footprint.shared_bytes}},
              {{.name = "first", .columns = t.chunk, .turns_left = chain.turns_input},
               {.name = "second", .columns = chain.tile_columns(), .left_in_registers = true}});

  const Shape input = chain.turns_input ? Shape{chain.batches, chain.depth, chain.rows}
                                        : Shape{chain.batches, chain.rows, chain.depth};
  const Shape padded{chain.width, round_up(chain.depth, chunk_of(dtype))};
  const Value weights = b.pad(b.reshape(chain.first.filter, {chain.width, chain.depth}), padded);
  const Values& outputs = problem.region.graph.outputs;
  const Expr rows = chain.batches * chain.rows;
  Results hidden{{chain.hidden}, 1, 1, rows, chain.width};
  Results results = chain.turns_result
                        ? Results{.values = outputs,
                                  .batches = chain.batches,
                                  .groups = 1,
                                  .rows = chain.columns,
                                  .columns = chain.rows,
                                  .sums = chain.result}
                        : Results{outputs, 1, 1, rows, chain.columns, {chain.hidden}};
  hidden.lists_vectors = results.lists_vectors = true;
  const std::vector sizes{text.size(chain.batches), text.size(chain.rows)};
  const std::vector arguments{
      map_boxes(text, chain.input, {dtype, input}, {kTileRows, kStepDepth}),
      map_boxes(text, {emitter.dense(weights), dense_strides(padded)}, {dtype, padded},
                {t.chunk, kStepDepth}),
      map_interleaved(text, chain.second.filter, kStepDepth, chain.tile_columns()),
      print_activation(text, "Hidden", hidden),
      print_epilogue(text, "Epilogue", results, chain.turns_result ? 0 : 1)};
  Writer& out = text.out();
  std::move(text).launch(min(ceil_div(chain.tiles(), t.crews), problem.target.multiprocessors),
                         footprint, [&] {
                           out.line("chain::Block<Config, Hidden, Epilogue>({{{}}}).run({});",
                                    fmt::join(sizes, ", "), fmt::join(arguments, ", "));
                         });
}

}  // namespace

const Tactic kChain{"chain", propose<false>, build, 2};
const Tactic kTurnedChain{"chain", propose<true>, build, 3};

}  // namespace cupola::cuda
