// A depthwise convolution as one kernel with the layers on either side, which instantiates
// kernels/depthwise/depthwise.cuh.

#include "cuda/backend.h"
#include "cuda/jit/named_atom.h"
#include "cuda/tactics/depthwise/block.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

template <size_t kLayers>
std::vector<Proposal> propose(const Problem& problem) {
  if (!has_atoms(problem) || problem.region.anchors().size() != kLayers) return {};
  Emitter scratch(backend(), problem);
  const std::optional<DepthwiseBlock> block = find_depthwise_block(problem.region, scratch);
  return block ? propose_tilings(block->work, problem) : std::vector<Proposal>();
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

void print_config(const DepthwiseBlock& block, const DepthwiseTiling& t, Instantiation& text) {
  const DepthwiseWork& work = block.work;
  const auto& [image, filter, down, along, channels, result] = work.planar;
  const Shape& input = text.emitter().builder().shape(image);
  Ints strips;
  for (int64_t strip = 0; strip < t.strips; ++strip)
    strips.push_back(strip * t.lines * down.stride);
  const int64_t lane = t.lane_pixels;
  const Footprint footprint = t.footprint(work);
  const Expr depth = text.emitter().builder().shape(block.expansion.left)[2];
  // The expansion's weights are on the left.
  const Atom& expansion = *atom_for(atom_for(work.input)->right, work.input);
  text.config(*atom_for(work.projected > 0 ? work.filtered : work.dtype),
              {print_named_atom(text.out(), "Expansion", expansion),
               Constant::type("Expanded", format_as(work.dtype)),
               Constant::type("Filtered", format_as(work.filtered)),
               {"kQuantizes", block.outer != block.filtered},
               {"kDown", down},
               {"kAlong", along},
               {"kLineTaps", work.line_taps()},
               {"kChannels", channels},
               {"kExpands", work.input_chunks > 0},
               {"kHasZeroPoint", block.zero_point.has_value()},
               {"kCentred", block.is_centred},
               {"kInputRun", block.input_run},
               {"kInputRuns", ceil_div(depth, block.input_run)},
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

/// A filter [channels, taps down, taps along, 1] of bytes, as ByteLine takes its lines.
Value in_words(Builder& b, Value filter, const DepthwiseWork& work) {
  const Window& along = work.planar.along;
  const Expr channels = b.shape(filter)[0], lines = b.shape(filter)[1];
  const Value spread = b.reshape(b.pad(filter, {channels, lines, along.taps, along.dilation}),
                                 {channels, lines, along.taps * along.dilation});
  const Value dilated = b.slice(spread, 2, 0, along.span());
  const Shape words{channels, lines, 4 * work.line_taps() / work.phases()};
  Values phases;
  for (int phase = 0; phase < work.phases(); ++phase)
    phases.push_back(b.add(Op::pad, {dilated}, {{"low", Shape{0, 0, phase}}}, {.shape = words}));
  return b.reshape(b.concat(phases, 2), {channels, lines, work.line_taps(), 4});
}

Operand pack_filter(Emitter& emitter, const DepthwiseWork& work, Expr channels) {
  Builder& b = emitter.builder();
  const Value filter = work.planar.filter;
  const Value words = is_int8(work.dtype) ? in_words(b, filter, work) : b.cast(filter, DType::f32);
  const Shape shape = b.shape(words);
  const Value padded = b.pad(words, {channels, shape[1], shape[2], shape[3]});
  const Value digits = b.reshape(padded, {channels / 16, 16, shape[1] * shape[2], shape[3]});
  return emitter.dense(b.permute(digits, {0, 2, 1, 3}));
}

/// Each slice's part of the depth is padded to whole steps.
Operand pack_projection(Emitter& emitter, const DepthwiseBlock& block, const DepthwiseTiling& t) {
  Builder& b = emitter.builder();
  const DepthwiseWork& work = block.work;
  const Expr columns = round_up(work.projected, 16), slices = t.slices(work);
  const Value matrix = b.pad(b.reshape(block.projection, {work.projected, work.planar.groups}),
                             {columns, slices * t.slice_channels()});
  const Value by_slice = b.pad(b.reshape(matrix, {columns, slices, t.slice_channels()}),
                               {columns, slices, t.filtered_depth(work)});
  return pack_pairs(emitter, b.reshape(by_slice, {columns, slices * t.filtered_depth(work)}), true);
}

/// Prints the template's Weights, for `channels` padded to whole slices.
std::string print_weights(const DepthwiseBlock& block, Expr channels, Instantiation& text) {
  Emitter& emitter = text.emitter();
  const Planar& planar = block.work.planar;
  std::string expansion = "nullptr", inner = "Inner{}";
  if (block.work.input_chunks > 0) {
    const Expr pixels = emitter.builder().shape(block.expansion.left)[1];
    expansion =
        text.pointer("const void", pack_expansion(emitter, block.expansion.right, channels));
    inner = print_activation(text, "Inner", {{block.inner}, 1, 1, pixels, planar.groups});
  } else {
    text.out().line("using Inner = NoActivation;");
  }
  const std::string filter = text.pointer("const u32", pack_filter(emitter, block.work, channels));
  const std::string zero_point =
      block.zero_point ? text.pointer("const u8", emitter.dense(*block.zero_point)) : "nullptr";
  const std::string outer = print_activation(
      text, "Outer", {{block.outer}, 1, 1, planar.pixels(), planar.groups, {block.expanded}});
  return fmt::format("depthwise::Weights<Inner, Outer>{{{}, {}, {}, {}, {}}}", expansion, filter,
                     zero_point, inner, outer);
}

/// Prints the template's Output, and returns its arguments.
std::string print_output(const DepthwiseBlock& block, const DepthwiseTiling& t,
                         const Values& outputs, Instantiation& text) {
  Emitter& emitter = text.emitter();
  const DepthwiseWork& work = block.work;
  if (work.projected == 0) {
    text.out().line("using Output = depthwise::Store<Config>;\n");
    return text.pointer(format_as(work.filtered), emitter.result(block.filtered));
  }
  const std::string weights = text.pointer("const void", pack_projection(emitter, block, t));
  const std::string epilogue = print_epilogue(
      text, "Epilogue", {outputs, 1, 1, work.planar.pixels(), work.projected, {block.filtered}},
      t.footprint(work).cluster);
  text.out().line("using Output = depthwise::Project<Config, Epilogue>;\n");
  return fmt::format("{{{}, {}}}", weights, epilogue);
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto t = config.get<DepthwiseTiling>();
  const DepthwiseBlock block = find_depthwise_block(problem.region, emitter).value();
  const DepthwiseWork& work = block.work;
  const Shape &input = emitter.builder().shape(work.planar.image), &result = work.planar.result;
  const Expr channels = t.slices(work) * t.slice_channels();
  const Footprint footprint = t.footprint(work);

  Instantiation text(emitter);
  text.include("depthwise/depthwise.cuh");
  print_config(block, t, text);
  const std::vector sizes{text.size(input[1]), text.size(input[2]), text.size(result[1]),
                          text.size(result[2])};
  const std::vector arguments{
      print_factor(text, "Input", lower_factor(emitter, block.expansion.left, block.input_run)),
      print_weights(block, channels, text),
      print_output(block, t, problem.region.graph.outputs, text), text.trigger(config)};
  Writer& out = text.out();
  std::move(text).launch(work.planar.tiles(t.height(), t.width) * t.slices(work), footprint, [&] {
    out.line("depthwise::run<Config, Output>({}, {{{}}}, {});", kOwnTile, fmt::join(sizes, ", "),
             fmt::join(arguments, ", "));
  });
}

}  // namespace

const Tactic kDepthwise{"depthwise", propose<1>, build, 1, kTriggers};
const Tactic kDepthwisePair{.name = "inverted_residual",
                            .propose = propose<2>,
                            .build = build,
                            .span = 2,
                            .triggers = kTriggers,
                            .compile_cost = 2.5};
const Tactic kInvertedResidual{.name = "inverted_residual",
                               .propose = propose<3>,
                               .build = build,
                               .span = 3,
                               .triggers = kTriggers,
                               .compile_cost = 2.5};

}  // namespace cupola::cuda
