// A pool or a convolution with narrow groups, as the kernel of image/stencil.cuh.

#include <algorithm>

#include "cuda/backend.h"
#include "cuda/tactics/common/narrow_groups.h"
#include "cuda/tactics/image/stencil_tiling.h"
#include "cuda/tactics/tactics.h"

namespace cupola::cuda {
namespace {

/// Sets the channels of a group. False if other tactics suit them better.
bool find_groups(const Graph& graph, const Node& convolution, Stencil& stencil) {
  const Shape& filter = graph[convolution.operands[1]].type.shape;
  const int64_t groups = convolution.integer("groups");
  if (!std::ranges::all_of(filter, &Expr::is_constant)) return false;
  stencil.group_inputs = static_cast<int>(filter.back().value());
  stencil.group_outputs = static_cast<int>(filter[0].value() / groups);
  const bool is_pointwise = element_count(filter) == filter[0] * filter.back();
  return (groups > 1 || !is_pointwise) && has_narrow_groups(graph, convolution);
}

/// The region's only pool or convolution, or the `argmax` of a max pool with indices.
std::optional<Value> find_anchor(const Region& region) {
  const Values anchors = region.anchors();
  if (anchors.empty() || anchors.size() > 2) return std::nullopt;
  const Node& last = region.graph[anchors.back()];
  if (last.op != Op::pool && last.op != Op::convolution) return std::nullopt;
  if (anchors.size() == 1) return anchors[0];
  const Node& first = region.graph[anchors[0]];
  if (first.op != Op::pool || first.text("combine") != "max") return std::nullopt;
  Attributes attributes = first.attributes;
  attributes["combine"] = "argmax";
  const bool are_alike = last.attributes == attributes && last.operands == first.operands &&
                         last.type.shape == first.type.shape;
  return are_alike ? std::optional(anchors[1]) : std::nullopt;
}

std::optional<Stencil> find_stencil(const Region& region, const Emitter& emitter) {
  const Value anchor = find_anchor(region).value(), first = region.anchors()[0];
  const Node& node = region.graph[anchor];
  const bool pool = node.op == Op::pool;
  Stencil stencil{.kind = pool ? node.text("combine") : "convolution",
                  .dtype = region.graph[node.operands[0]].type.dtype};
  if (!pool && !find_groups(region.graph, node, stencil)) return std::nullopt;

  Values outputs, of_maxima;
  for (Value output : region.graph.outputs) {
    const bool reads_maxima =
        first != anchor &&
        std::ranges::count(emitter.remainder({output}, {first}).leaves, first) > 0;
    (reads_maxima ? of_maxima : outputs).push_back(output);
  }
  stencil.work = ImageWork::of(emitter, anchor, outputs);
  if (!stencil.work) return std::nullopt;
  if (first != anchor) {
    stencil.maxima = PixelAccess::writing(emitter, of_maxima, first);
    if (!stencil.maxima || stencil.maxima->sizes() != stencil.work->output.sizes())
      return std::nullopt;
  }

  const Shape& last = region.graph[node.operands.back()].type.shape;
  const Shape taps = pool ? node.sizes("window") : Shape(last.begin() + 1, last.end() - 1);
  const std::span own = std::span(stencil.windows).last(taps.size());
  for (size_t i = 0; i < taps.size(); ++i) {
    const Shape given{taps[i], node.sizes("strides")[i],
                      taps[i] == 1 ? 1 : node.sizes("dilations")[i], node.sizes("padding")[i]};
    if (!std::ranges::all_of(given, &Expr::is_constant)) return std::nullopt;
    const auto at = [&](int j) { return static_cast<int>(given[j].value()); };
    own[i] = {at(0), at(1), at(2), at(3)};
  }
  return stencil;
}

template <bool kIsRun>
std::vector<Proposal> propose(const Problem& problem) {
  if (!find_anchor(problem.region)) return {};
  const Emitter scratch(backend(), problem);
  const std::optional<Stencil> stencil = find_stencil(problem.region, scratch);
  if (!stencil || (stencil->maxima || stencil->work->output.is_viewed()) != kIsRun) return {};
  return propose_tilings(*stencil, problem);
}

/// As the kernel's Piece describes it.
Operand pack_filter(Emitter& emitter, const Stencil& stencil, const StencilTiling& t) {
  Builder& b = emitter.builder();
  const auto& [deep, down, along] = stencil.windows;
  const int team = t.tile.team, channels = t.tile.channels;
  Value filter = b.cast(b[stencil.work->anchor].operands[1], compute_type(stencil.dtype));
  Shape shape = b.shape(filter);
  const Expr slabs = ceil_div(shape[0], team * channels), steps = shape.back() / t.inputs;
  shape[0] = slabs * team * channels;
  filter = b.reshape(b.pad(filter, shape),
                     {slabs, team, channels, deep.taps, down.taps, along.taps, steps, t.inputs});
  const Expr lines = slabs * deep.taps * steps * down.taps;
  const Expr length = along.taps * t.inputs * channels, pieces = ceil_div(length, 4);
  filter = b.reshape(b.permute(filter, {0, 3, 6, 4, 1, 5, 7, 2}), {lines, team, length});
  filter = b.reshape(b.pad(filter, {lines, team, 4 * pieces}), {lines, team, pieces, 4});
  return emitter.dense(b.permute(filter, {0, 2, 1, 3}));
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  const auto t = config.get<StencilTiling>();
  const Stencil stencil = find_stencil(problem.region, emitter).value();
  const auto& [anchor, input, output] = stencil.work.value();
  const auto& [deep, down, along] = stencil.windows;

  Instantiation text(emitter);
  text.include("image/stencil.cuh");
  std::vector<Constant> constants = t.tile.constants();
  constants.insert(constants.end(), {{"kKind", fmt::format("stencil::Kind::{}", stencil.kind)},
                                     {"kDeep", deep},
                                     {"kDown", down},
                                     {"kAlong", along},
                                     {"kGroupInputs", stencil.group_inputs},
                                     {"kGroupOutputs", stencil.group_outputs},
                                     {"kGroups", t.groups(stencil)},
                                     {"kInputs", t.inputs},
                                     {"kTapsAtOnce", stencil.taps_at_once()},
                                     {"kUnrolls", t.unrolls}});
  text.config(stencil.dtype, constants, {});
  const ThreadTile::Runs loads = t.loads(stencil);
  std::vector<std::string> arguments{
      print_sizes(text, input.sizes()), print_sizes(text, output.sizes()),
      input.print(text, "Input", loads.axis, loads.width),
      stencil.multiplies() ? text.pointer("const void", pack_filter(emitter, stencil, t))
                           : "nullptr",
      t.tile.print_output(text, "Output", output)};
  if (stencil.maxima) arguments.push_back(t.tile.print_output(text, "Maxima", *stencil.maxima));
  launch_tiles(std::move(text), t.tile, output, t.resident, is_long(problem),
               fmt::format("stencil::run<Config>({});", fmt::join(arguments, ", ")));
}

}  // namespace

const Tactic kStencil{"stencil", propose<false>, build};
const Tactic kLongerStencil{"stencil", propose<true>, build, 2};

}  // namespace cupola::cuda
