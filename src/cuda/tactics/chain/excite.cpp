// The gate of a squeeze-and-excite block, or any two small layers on a few rows, as one kernel that
// instantiates kernels/chain/excite.cuh.

#include <algorithm>
#include <cmath>

#include "cuda/backend.h"
#include "cuda/jit/epilogue.h"
#include "cuda/tactics/common/cost.h"
#include "cuda/tactics/common/factors.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

struct Gate : Perceptron {
  DType dtype;
  Value input;  ///< [rows, pixels, depth]
  /// What the first layer reads, if a sum over pixels makes that.
  std::optional<Value> squeezed = {};
};

struct GateTiling {
  int split, threads;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GateTiling, split, threads)

/// What one block holds, padded.
struct Slice {
  Slice(const Gate& gate, const GateTiling& t) {
    const int64_t chunk = chunk_of(gate.dtype);
    const auto share = [](int size, int parts, int64_t unit) {
      return static_cast<int>(tiles_over(size, parts * unit) * unit);
    };
    channels = share(gate.depth, t.split, chunk);
    width = share(gate.width, 1, chunk);
    columns = share(gate.columns, t.split, 4);

    const SharedType element = SharedType::of(gate.dtype), sum = SharedType::of(DType::f32);
    shared = {{{"first", element, width, channels},
               {"second", element, columns, width},
               {"by_warp", sum, t.threads / 32, channels},
               {"squeezed", sum, channels},
               {"by_block", sum, t.split, width},
               {"hidden", sum, width},
               {"filled", SharedType::barrier()}}};
    footprint = {t.threads, shared.bytes(), t.split};
  }

  [[nodiscard]] Counts counts(const Gate& gate, int64_t rows, int64_t pixels) const {
    const int threads = footprint.threads;
    const auto elements = static_cast<double>(pixels * channels);
    const double bytes = SharedType::of(gate.dtype).bytes,
                 weights = 1. * (channels + columns) * width;
    return {.kernel = "chain/excite",
            .footprint = footprint,
            .tiles = rows * footprint.cluster,
            .warps = threads / 32,
            .shared_bytes = weights * bytes,
            .instructions = 2 * (elements + weights) / threads,
            .input_bytes = elements * bytes,
            .weight_bytes = weights * bytes,
            .blocking_loads = std::ceil(elements * bytes / kAlignment / 4 / threads),
            .partial_sums = 1. * threads / 32 * channels};
  }

  int channels, width, columns;
  SharedLayout shared;
  Footprint footprint{};
};

/// Makes the gate's input the operand of `sum`, whose summed axes are its pixels.
bool add_sum(Gate& gate, Value sum, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Node& node = b[sum];
  gate.squeezed = look_through_reshapes(b.graph(), gate.input);
  if (node.text("combine") != "add" || node.type.dtype != DType::f32 ||
      !is_multiple(gate.depth, node.type.shape.back()) ||
      !activation_ops(emitter, *gate.squeezed, sum)) {
    return false;
  }
  const Ints axes = node.ints("axes");
  Ints order = identity_order(node.type.rank());
  std::ranges::stable_partition(order,
                                [&](int64_t axis) { return std::ranges::count(axes, axis) > 0; });
  const Value by_pixel = b.permute(node.operands[0], order);
  const Expr pixels = element_count(std::span(b.shape(by_pixel)).first(axes.size()));
  gate.input =
      b.permute(b.reshape(by_pixel, {pixels, b.shape(gate.input)[0], gate.depth}), {1, 0, 2});
  return true;
}

std::optional<Gate> find_gate(const Region& region, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Values anchors = region.anchors();
  const std::optional<Perceptron> layers = as_perceptron(emitter, anchors);
  const DType dtype = b.dtype(anchors[0]);
  const auto has_floats = [&](Value layer) { return b.dtype(b[layer].operands[0]) == dtype; };
  if (!layers || !std::ranges::all_of(anchors, has_floats) || compute_type(dtype) != DType::f32 ||
      layers->depth % chunk_of(dtype) != 0 || layers->columns % 4 != 0 ||
      !ends_in(emitter, region.graph.outputs, anchors[1])) {
    return std::nullopt;
  }
  Gate gate{*layers, dtype,
            b.reshape(layers->first.image, {layers->first.pixels(), 1, layers->depth})};
  for (Value value = 0; value < region.graph.size(); ++value) {
    if (b[value].op != Op::reduce) continue;
    if (gate.squeezed || !add_sum(gate, value, emitter)) return std::nullopt;
  }
  return gate;
}

template <bool kSums>
std::vector<Proposal> propose(const Problem& problem) {
  const Target& target = problem.target;
  if (!has_atoms(problem) || problem.region.anchors().size() != 2) return {};
  Emitter scratch(backend(), problem);
  const std::optional<Gate> gate = find_gate(problem.region, scratch);
  if (!gate || gate->squeezed.has_value() != kSums) return {};

  const Ints input = evaluate(scratch.builder().shape(gate->input), problem.usual);
  std::vector<Proposal> proposals;
  for (const GateTiling& t : std::to_array<GateTiling>(
           {{1, 256}, {1, 1024}, {2, 256}, {4, 256}, {4, 512}, {8, 256}, {8, 512}})) {
    const Slice slice(*gate, t);
    if (t.split > hardware_of(target).has.largest_cluster ||
        input[0] * t.split > target.multiprocessors ||
        slice.footprint.shared_bytes > target.shared_bytes ||
        std::max({slice.channels, slice.width, slice.columns / 2}) > 2 * t.threads) {
      continue;
    }
    proposals.push_back(
        CostModel(problem).estimate(slice.counts(*gate, input[0], input[1])).propose(t));
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto t = config.get<GateTiling>();
  Builder& b = emitter.builder();
  const Gate gate = find_gate(problem.region, emitter).value();
  const Slice slice(gate, t);
  const Expr rows = b.shape(gate.input)[0], pixels = b.shape(gate.input)[1];

  Instantiation text(emitter);
  text.include("chain/excite.cuh");
  text.config(gate.dtype,
              {{"kChannels", gate.depth},
               {"kHidden", gate.width},
               {"kResultColumns", gate.columns},
               {"kSliceChannels", slice.channels},
               {"kPaddedHidden", slice.width},
               {"kSliceColumns", slice.columns},
               {"kSplit", t.split},
               {"kThreads", t.threads}},
              slice.shared);
  const Value first =
      b.reshape(b.pad(gate.first.filter, {slice.width, 1, 1, t.split * slice.channels}),
                {slice.width, t.split, slice.channels});
  const Value second = b.pad(gate.second.filter, {t.split * slice.columns, 1, 1, slice.width});
  const Values squeezed = gate.squeezed ? Values{*gate.squeezed} : Values{};
  const std::vector<std::string> arguments{
      text.size(pixels),
      print_factor(text, "Input", lower_factor(emitter, gate.input, chunk_of(gate.dtype)),
                   {.may_copy = false}),
      gate.squeezed ? print_activation(text, "Squeeze", {squeezed, 1, 1, rows, gate.depth})
                    : "NoActivation{}",
      text.pointer("const u8", emitter.dense(b.permute(first, {1, 0, 2}))),
      print_activation(text, "Hidden", {{gate.hidden}, 1, 1, rows, gate.width, squeezed}),
      text.pointer("const u8", emitter.dense(second)),
      print_epilogue(text, "Epilogue",
                     {problem.region.graph.outputs, 1, 1, rows, gate.columns, {gate.hidden}}, 1),
      text.trigger(config)};
  Writer& out = text.out();
  std::move(text).launch(rows * t.split, slice.footprint, [&] {
    out.line("excite::run<Config>({}, {});", kOwnTile, fmt::join(arguments, ", "));
  });
}

}  // namespace

const Tactic kExcite{"excite", propose<false>, build, 2, kTriggers};
const Tactic kSqueezeExcite{"excite", propose<true>, build, 3, kTriggers};

}  // namespace cupola::cuda
