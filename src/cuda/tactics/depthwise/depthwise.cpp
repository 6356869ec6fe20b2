// A depthwise convolution as one kernel with the layers on either side, which instantiates
// kernels/depthwise/depthwise.cuh.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/depthwise/tiling.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// A thread that gathers whole windows for the expansion keeps them in registers.
constexpr int kMostGatheredChunks = 8;
/// Along one axis. The kernel unrolls them all, so longer filters are left to the stencil.
constexpr int kMostTaps = 9;

struct Chain {
  DepthwiseWork work;
  Value expanded, filtered;  ///< What the filter reads, and its result after the activation.
  Factors expansion = {};    ///< With none, the left factor is the channels themselves.
  Value projection = 0;      ///< Its weights.
};

bool is_depthwise(const Node& node) {
  return node.op == Op::convolution && node.integer("groups") > 1 &&
         node.type.shape.back() == node.integer("groups");
}

bool add_expansion(Chain& chain, Value anchor, Emitter& emitter) {
  const Graph& graph = emitter.graph();
  const std::optional<Planar> planar = as_planar(emitter, anchor);
  const std::optional<int> ops = activation_ops(emitter, chain.expanded, anchor);
  if (!planar || !ops || planar->groups != 1 || !suits_tensor_cores(graph[anchor]) ||
      planar->result[3] != chain.work.planar.groups ||
      graph[anchor].type.dtype != chain.work.dtype) {
    return false;
  }
  chain.expansion = factors_of(emitter, anchor);
  const Expr depth = graph[chain.expansion.right].type.shape[2];
  chain.work.input_chunks = static_cast<int>(tiles_over(depth.value(), chunk_of(chain.work.dtype)));
  chain.work.inner_ops = *ops;
  return true;
}

bool add_projection(Chain& chain, Value anchor, const Region& region, Emitter& emitter) {
  const Graph& graph = emitter.graph();
  const std::optional<Planar> planar = as_planar(emitter, anchor);
  if (!planar || planar->groups != 1 || !planar->is_pointwise() ||
      !suits_tensor_cores(graph[anchor]) || planar->pixels() != chain.work.planar.pixels() ||
      graph[planar->filter].type.shape[3] != chain.work.planar.groups) {
    return false;
  }
  chain.filtered = look_through_reshapes(graph, planar->image);
  chain.projection = planar->filter;
  chain.work.projected = static_cast<int>(planar->result[3].value());
  return ends_in(emitter, region.graph.outputs, anchor);
}

std::optional<Chain> find_chain(const Region& region, Emitter& emitter) {
  const Graph& graph = emitter.graph();
  const Values anchors = region.anchors();
  const auto middle =
      std::ranges::find_if(anchors, [&](Value v) { return is_depthwise(graph[v]); });
  if (middle == anchors.end() || middle - anchors.begin() > 1 || anchors.end() - middle > 2) {
    return std::nullopt;
  }
  const std::optional<Planar> planar = as_planar(emitter, *middle);
  const DType dtype = graph[*middle].type.dtype;
  if (!planar || graph[planar->filter].type.shape[3] != 1 || !is_float(dtype) ||
      dtype == DType::f64 || planar->groups % chunk_of(dtype) != 0) {
    return std::nullopt;
  }
  if (std::max(planar->down.taps, planar->along.taps) > kMostTaps) return std::nullopt;

  Builder& b = emitter.builder();
  const Shape& image = b.shape(planar->image);
  Chain chain{{*planar, dtype},
              look_through_reshapes(graph, planar->image),
              region.graph.outputs[0],
              {b.reshape(planar->image, {1, image[0] * image[1] * image[2], image[3]}), 0}};
  const bool expands = middle != anchors.begin(), projects = middle + 1 != anchors.end();
  if ((expands && !add_expansion(chain, anchors.front(), emitter)) ||
      (projects ? !add_projection(chain, anchors.back(), region, emitter)
                : region.graph.outputs.size() != 1)) {
    return std::nullopt;
  }
  const std::optional<int> ops = activation_ops(emitter, chain.filtered, *middle);
  if (!ops || b.dtype(chain.filtered) != dtype) return std::nullopt;
  chain.work.outer_ops = *ops;
  chain.work.input_in_memory =
      is_in_memory(lower_factor(emitter, chain.expansion.left, chunk_of(dtype)));
  const bool can_gather = expands && chain.work.input_chunks <= kMostGatheredChunks;
  return chain.work.input_in_memory || can_gather ? std::optional(chain) : std::nullopt;
}

template <size_t kLayers>
std::vector<Proposal> propose(const Problem& problem) {
  if (!has_atoms(problem) || problem.region.anchors().size() != kLayers) return {};
  Emitter scratch(backend(), problem);
  const std::optional<Chain> chain = find_chain(problem.region, scratch);
  return chain ? propose_tilings(chain->work, problem) : std::vector<Proposal>();
}

/// Bit i says whether a real output reads padding at place i of any run of `length` that starts at
/// one of `firsts` past a tile's first read.
uint32_t padded_places(const Window& window, Expr input, Expr output, int tile, const Ints& firsts,
                       int length) {
  if (!input.is_constant() || !output.is_constant()) return ~0U;
  const int64_t last = window.reach(static_cast<int>(output.value())) - 1 - window.padding;
  uint32_t bits = 0;
  for (int64_t corner = 0; corner < output.value(); corner += tile) {
    for (int64_t first : firsts) {
      for (int i = 0; i < length; ++i) {
        const int64_t at = corner * window.stride - window.padding + first + i;
        if (at < 0 || (input.value() <= at && at <= last)) bits |= 1U << i;
      }
    }
  }
  return bits;
}

void print_config(const DepthwiseWork& work, const DepthwiseTiling& t, Instantiation& text) {
  const auto& [image, filter, down, along, channels, result] = work.planar;
  const Shape& input = text.emitter().builder().shape(image);
  Ints strips;
  for (int64_t strip = 0; strip < t.strips; ++strip)
    strips.push_back(strip * t.lines * down.stride);
  const int64_t lane = t.lane_pixels;
  const Footprint footprint = t.footprint(work);
  text.config(*atom_for(work.dtype),
              {{"kDown", down},
               {"kAlong", along},
               {"kChannels", channels},
               {"kExpands", work.input_chunks > 0},
               {"kInputChunks",
                work.input_chunks > 0 ? work.input_chunks : channels / chunk_of(work.dtype)},
               {"kPaddedLines",
                padded_places(down, input[1], result[1], t.height(), strips, down.reach(t.lines))},
               {"kPaddedPixels", padded_places(along, input[2], result[2], t.width,
                                               {0, lane, 2 * lane, 3 * lane}, t.lane_pixels)},
               {"kTileHeight", t.height()},
               {"kTileWidth", t.width},
               {"kLanePixels", t.lane_pixels},
               {"kStrips", t.strips},
               {"kSliceChannels", t.slice_channels()},
               {"kBatch", t.batch},
               {"kResultColumns", work.projected},
               {"kColumns", round_up(work.projected, 16)},
               {"kRowGroups", t.row_groups},
               {"kColumnGroups", t.column_groups},
               {"kDepthGroups", 1},
               {"kSplit", footprint.cluster},
               {"kThreads", footprint.threads},
               {"kPatchDepth", t.patch_depth(work)},
               {"kWarpRows", t.warp_rows()}},
              t.shared(work));
}

/// As A fragments, with a lane's two rows being adjacent channels.
Operand pack_expansion(Emitter& emitter, Value right, Expr channels) {
  Builder& b = emitter.builder();
  const int64_t chunk = chunk_of(b.dtype(right));
  const Expr steps = ceil_div(b.shape(right)[2], 2 * chunk);
  const Value padded = b.pad(right, {1, channels, steps * 2 * chunk});
  const Value digits = b.reshape(padded, {channels / 16, 8, 2, steps, 2, 4, chunk / 4});
  return emitter.dense(b.permute(digits, {0, 3, 1, 5, 4, 2, 6}));
}

Operand pack_filter(Emitter& emitter, Value filter, Expr channels) {
  Builder& b = emitter.builder();
  const Shape& shape = b.shape(filter);
  const Value padded = b.pad(b.cast(filter, DType::f32), {channels, shape[1], shape[2], 1});
  return emitter.dense(b.transpose(b.reshape(padded, {channels / 16, 16, shape[1] * shape[2]})));
}

/// Prints the template's Weights, for `channels` padded to whole slices.
std::string print_weights(const Chain& chain, Expr channels, Instantiation& text) {
  Emitter& emitter = text.emitter();
  const Planar& planar = chain.work.planar;
  std::string expansion = "nullptr", inner = "Inner{}";
  if (chain.work.input_chunks > 0) {
    const Expr pixels = emitter.builder().shape(chain.expansion.left)[1];
    expansion =
        text.pointer("const void", pack_expansion(emitter, chain.expansion.right, channels));
    inner = print_activation(text, "Inner", {{chain.expanded}, 1, 1, pixels, planar.groups});
  } else {
    text.out().line("using Inner = NoActivation;");
  }
  const std::string filter =
      text.pointer("const f32", pack_filter(emitter, planar.filter, channels));
  const std::string outer = print_activation(
      text, "Outer", {{chain.filtered}, 1, 1, planar.pixels(), planar.groups, {chain.expanded}});
  return fmt::format("depthwise::Weights<Inner, Outer>{{{}, {}, {}, {}}}", expansion, filter, inner,
                     outer);
}

/// Prints the template's Output, and returns its arguments.
std::string print_output(const Chain& chain, Expr channels, int split, const Values& outputs,
                         Instantiation& text) {
  Emitter& emitter = text.emitter();
  const DepthwiseWork& work = chain.work;
  if (work.projected == 0) {
    text.out().line("using Output = depthwise::Store<Config>;\n");
    return text.pointer(format_as(work.dtype), emitter.result(chain.filtered));
  }
  Builder& b = emitter.builder();
  const Value matrix = b.reshape(chain.projection, {work.projected, work.planar.groups});
  const std::string weights = text.pointer(
      "const void",
      pack_pairs(emitter, b.pad(matrix, {round_up(work.projected, 16), channels}), true));
  const std::string epilogue = print_epilogue(
      text, "Epilogue", {outputs, 1, 1, work.planar.pixels(), work.projected, {chain.filtered}},
      split);
  text.out().line("using Output = depthwise::Project<Config, Epilogue>;\n");
  return fmt::format("{{{}, {}}}", weights, epilogue);
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto t = config.get<DepthwiseTiling>();
  const Chain chain = find_chain(problem.region, emitter).value();
  const DepthwiseWork& work = chain.work;
  const Shape &input = emitter.builder().shape(work.planar.image), &result = work.planar.result;
  const Expr channels = t.slices(work) * t.slice_channels();
  const Footprint footprint = t.footprint(work);

  Instantiation text(emitter);
  text.include("depthwise/depthwise.cuh");
  print_config(work, t, text);
  const std::vector sizes{text.size(input[1]), text.size(input[2]), text.size(result[1]),
                          text.size(result[2])};
  const std::vector arguments{
      print_factor(text, "Input",
                   lower_factor(emitter, chain.expansion.left, chunk_of(work.dtype))),
      print_weights(chain, channels, text),
      print_output(chain, channels, footprint.cluster, problem.region.graph.outputs, text),
      text.trigger(config)};
  Writer& out = text.out();
  std::move(text).launch(work.planar.tiles(t.height(), t.width) * t.slices(work), footprint, [&] {
    out.line("depthwise::run<Config, Output>({}, {{{}}}, {});", kOwnTile, fmt::join(sizes, ", "),
             fmt::join(arguments, ", "));
  });
}

}  // namespace

const Tactic kDepthwise{"depthwise", propose<1>, build, 1, kTriggers};
const Tactic kDepthwisePair{"inverted_residual", propose<2>, build, 2, kTriggers};
const Tactic kInvertedResidual{"inverted_residual", propose<3>, build, 3, kTriggers};

}  // namespace cupola::cuda
