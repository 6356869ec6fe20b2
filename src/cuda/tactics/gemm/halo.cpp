// The form of a convolution with no stride, for Hopper: kernels/gemm/halo.cuh. It takes volumes,
// narrow layers, the parts of a concatenation, and the phases of an upsampled image.

#include <algorithm>

#include "cuda/tactics/common/tensor_maps.h"
#include "cuda/tactics/gemm/channel_parts.h"
#include "cuda/tactics/gemm/halo_tiling.h"
#include "cuda/tactics/gemm/persistent_input.h"
#include "ir/phases.h"

namespace cupola::cuda {
namespace {

/// With less work than this in microseconds, or fewer rows, the other forms have better tiles.
constexpr double kLeastMicroseconds = 2, kLeastAsRival = 12;
constexpr int64_t kFewestRows = 512;
/// The persistent form is a rival on the images that it can read, unless its tiles are too wide.
constexpr int64_t kNarrowColumns = 48;
constexpr size_t kMostOffers = 6, kOffersAsRival = 2;
constexpr int64_t kLongestWindow = 64;

struct Halo {
  HaloWork work;
  Values parts;  ///< [images, depth, height, width, channels]
  Value filter;  ///< [phases, columns, taps..., channels]
  std::optional<Epilogue> staged;
};

/// An image's shape as that of a volume.
Shape with_depth(Shape shape) {
  if (shape.size() == 4) shape.insert(shape.begin() + 1, 1);
  return shape;
}

std::optional<std::array<HaloAxis, 3>> axes_of(const Node& node, const Shape& filter,
                                               const std::optional<Phases>& phases) {
  std::array<HaloAxis, 3> axes;
  const size_t spatial = filter.size() - 2;
  for (size_t i = 0; i < spatial; ++i) {
    const Shape given{phases ? phases->taps[i] : filter[i + 1], node.sizes("dilations")[i],
                      node.sizes("padding")[i], phases ? phases->counts[i] : 1};
    const auto is_small = [](Expr x) { return x.is_constant() && x.value() <= kLongestWindow; };
    if (!std::ranges::all_of(given, is_small) || node.sizes("strides")[i] != 1) return std::nullopt;
    const auto at = [&](int j) { return static_cast<int>(given[j].value()); };
    axes[axes.size() - spatial + i] = {at(0), at(1), at(2), at(3)};
  }
  return axes;
}

/// A first layer has too few channels to fill a wgmma, and its volume is copied to align them. That
/// copy can as well give each pixel the channels of all its taps along a line.
void fold_line_into_channels(Builder& b, Halo& halo) {
  HaloAxis& x = halo.work.axes[2];
  Shape padded = b.shape(halo.parts[0]), low(padded.size(), 0);
  const Expr channels = padded[4];
  if (halo.parts.size() > 1 || x.phases > 1 || x.taps == 1 ||
      !is_less(channels * x.taps, halo.work.atom->depth + 1)) {
    return;
  }
  low[3] = x.padding;
  padded[3] = padded[3] + 2 * x.padding;
  const Shape pixels{padded[0], padded[1], padded[2], halo.work.sizes[3]};
  const auto with = [&](const Shape& more) {
    Shape shape = pixels;
    shape.insert(shape.end(), more.begin(), more.end());
    return shape;
  };
  const Value windows =
      b.add(Op::unfold, {b.add(Op::pad, halo.parts, {{"low", low}}, {.shape = padded})},
            {{"dilations", Shape{1, 1, x.dilation}}, {"strides", Shape{1, 1, 1}}},
            {.shape = with({1, 1, x.taps, channels})});
  halo.parts = {b.reshape(windows, with({channels * x.taps}))};
  Shape filter = b.shape(halo.filter);
  filter[5] = filter[5] * std::exchange(filter[4], 1);
  halo.filter = b.reshape(halo.filter, filter);
  x = {};
}

std::optional<Halo> find_halo(const Product& product, Emitter& emitter) {
  Builder& b = emitter.builder();
  const Node& node = b[product.anchor];
  const int rank = node.type.rank();
  if (node.op != Op::convolution || node.integer("groups") != 1 || rank < 4 || rank > 5 ||
      is_narrow(b.dtype(node.operands[0])) || !emitter.is_weight(node.operands[1])) {
    return std::nullopt;
  }
  const Type& filter = b.type(node.operands[1]);
  const std::optional<Phases> phases = summable_phases(b.graph(), node);
  const auto axes = axes_of(node, filter.shape, phases);
  if (!axes || filter.elements() == 0) return std::nullopt;

  Shape sizes = with_depth(node.type.shape), stacked = filter.shape;
  sizes.pop_back();
  stacked.insert(stacked.begin(), 1);
  Halo halo{{atom_for(filter.dtype), rank == 5, *axes, sizes, {}, filter.shape[0].value()},
            phases ? Values{without_repeated_pixels(b, node.operands[0], *phases)}
                   : channel_parts(b, node.operands[0]),
            phases ? summed_filters(b, node, *phases) : b.reshape(node.operands[1], stacked)};
  HaloWork& work = halo.work;
  if (work.is_volume) fold_line_into_channels(b, halo);
  for (Value& part : halo.parts) {
    part = b.reshape(part, with_depth(b.shape(part)));
    const Expr channels = b.shape(part).back();
    if (!channels.is_constant() || channels == 0) return std::nullopt;
    work.part_bytes.push_back(channels.value() * size_of(filter.dtype));
    if (!copyable_view(emitter, part)) work.copied_bytes = work.copied_bytes + b.type(part).bytes();
  }
  for (size_t i = 1; i < sizes.size(); ++i) {
    // A map cannot be empty, as an image whose padding alone gives a result would be.
    if (b.shape(halo.parts[0])[i].range().min == 0 && sizes[i].range().min > 0) return std::nullopt;
    work.sizes[i] = sizes[i] / work.axes[i - 1].phases;
  }

  const DType result = b.dtype(product.outputs[0]);
  if (!is_narrow(result) && is_float(result)) {
    halo.staged =
        Epilogue::staged(emitter, product.outputs, product.anchor, panel_columns(result, false));
  }
  if (halo.staged) {
    work.kept_run = static_cast<int>(chunk_of(result));
    work.has_residual = halo.staged->residual().has_value();
  }
  work.epilogue_ops = instructions_in(emitter.remainder(product.outputs, {product.anchor}).graph);
  work.group = product.moments ? product.moments->group : 0;
  return work.taps() > 1 && (halo.staged || !product.moments) ? std::optional(std::move(halo))
                                                              : std::nullopt;
}

std::vector<Offer> offer(const Product& product, Emitter& emitter, const Setting& setting) {
  if (!hardware_of(setting.target()).has.wgmma || !setting.is_alone ||
      setting.roofline < kLeastMicroseconds) {
    return {};
  }
  const std::optional<Halo> halo = find_halo(product, emitter);
  if (!halo) return {};
  const HaloWork& work = halo->work;
  const int64_t channels = emitter.builder().shape(halo->filter).back().value();
  // In an image, a first layer's few channels are the stem's work.
  if ((!work.is_volume && channels < work.atom->depth) ||
      element_count(work.sizes).evaluate(setting.usual) * work.phases() < kFewestRows) {
    return {};
  }
  const bool has_rival = work.columns > kNarrowColumns && !product.moments &&
                         PersistentInput::of(emitter, product.anchor);
  if (!has_rival) return offer_tilings(work, setting, kMostOffers);
  // Its many widths of tile can leave fewer multiprocessors idle, which only a large layer notices.
  return setting.roofline < kLeastAsRival ? std::vector<Offer>()
                                          : offer_tilings(work, setting, kOffersAsRival);
}

/// Packs the filter, and returns its map as an argument.
std::string map_filter(Instantiation& text, const Halo& halo, const HaloTiling& t) {
  Builder& b = text.emitter().builder();
  const HaloWork& work = halo.work;
  const DType dtype = b.dtype(halo.filter);
  const int64_t step = t.step_bytes / size_of(dtype), first_taps = work.first_axis().taps;
  const int64_t phases = work.phases(), other_taps = work.taps() / first_taps;
  const int64_t across = tiles_over(work.columns, t.columns), run = t.run(work);

  Shape shape{phases, work.columns, first_taps, other_taps, b.shape(halo.filter).back()};
  const Value backwards =
      b.add(Op::slice, {b.reshape(halo.filter, shape)},
            {{"starts", Shape{0, 0, first_taps - 1, 0, 0}}, {"steps", Shape{1, 1, -1, 1, 1}}},
            {.shape = shape});
  Values padded;
  Expr start = 0;
  for (Value part : halo.parts) {
    const Expr channels = b.shape(part).back();
    padded.push_back(
        b.pad(b.slice(backwards, 4, std::exchange(start, start + channels), channels),
              {phases, across * t.columns, first_taps, other_taps, round_up(channels, step)}));
  }
  // A column is made of the panel, the lane, the accumulator, and the place in a pair.
  const Value digits =
      b.reshape(b.concat(padded, 4), {phases * across, t.columns / (4 * run), 4, run / 2, 2,
                                      first_taps, other_taps, t.steps(work), step});
  const Value packed = b.permute(digits, {0, 7, 6, 5, 1, 3, 2, 4, 8});
  const int64_t tap = t.columns * step, taps = b.type(packed).elements().value() / tap;
  return text.tensor_map(text.emitter().dense(packed), {.dtype = dtype,
                                                        .sizes = {step, t.columns, taps, 1, 1},
                                                        .strides = {1, step, tap, step, step},
                                                        .box = {step, t.columns, 1, 1, 1},
                                                        .steps = {1, 1, 1, 1, 1}});
}

/// Returns a part of the input as an argument, after copying it if need be.
std::string map_part(Instantiation& text, Value part, const Ints& patch, int step_bytes) {
  Emitter& emitter = text.emitter();
  auto [dtype, shape] = emitter.graph()[part].type;
  const Expr channels = shape.back();
  std::optional<Emitter::Strided> view = copyable_view(emitter, part);
  if (!view) {
    shape.back() = round_up(channels, chunk_of(dtype));
    view = {emitter.dense(emitter.builder().pad(part, shape)), dense_strides(shape)};
  }
  TensorMap map{.dtype = dtype,
                .sizes = {shape.rbegin(), shape.rend()},
                .strides = {view->strides.rbegin(), view->strides.rend()},
                .box = {step_bytes / size_of(dtype), patch[2], patch[1], patch[0], 1},
                .steps = {1, 1, 1, 1, 1},
                .reads_ahead = channels.value() * size_of(dtype) > step_bytes};
  for (size_t axis = 1; axis < map.sizes.size(); ++axis) {
    if (map.sizes[axis] == 1) map.strides[axis] = chunk_of(dtype);
  }
  return fmt::format("halo::Part<{}>{{{}}}", channels,
                     text.tensor_map(view->operand, std::move(map)));
}

/// Defines the Epilogue, and returns the kernel's Output as an argument.
std::string print_output(Instantiation& text, const Product& product, const Halo& halo,
                         const HaloTiling& t) {
  Emitter& emitter = text.emitter();
  const auto& [dtype, shape] = emitter.graph()[product.outputs[0]].type;
  text.admit(element_count(shape));
  if (!t.keeps_result(halo.work)) {
    const Results results{product.outputs, 1, 1, element_count(shape) / shape.back(), shape.back()};
    return Epilogue::storing(emitter, results, t.run(halo.work)).print(text, "Epilogue");
  }
  std::vector members{halo.staged->print(text, "Epilogue")};
  members.push_back(text.pointer(format_as(dtype), emitter.result(product.outputs[0])));
  const std::optional<Value> residual = halo.staged->residual();
  members.push_back(residual
                        ? text.pointer(fmt::format("const {}", dtype), emitter.dense(*residual))
                        : "nullptr");
  if (product.moments) members.push_back(text.pointer("GroupMoments", product.moments->place));
  return fmt::format("{}", fmt::join(members, ", "));
}

Member print(const Product& product, const Json& tiling, Instantiation& text,
             const Problem& problem) {
  const auto t = tiling.get<HaloTiling>();
  const Halo halo = find_halo(product, text.emitter()).value();
  const HaloWork& work = halo.work;
  const DType result = text.emitter().graph()[product.outputs[0]].type.dtype;
  text.config(*work.atom,
              t.roles().constants({{"kZ", work.axes[0]},
                                   {"kY", work.axes[1]},
                                   {"kX", work.axes[2]},
                                   {"kIsVolume", work.is_volume},
                                   {"kResultColumns", work.columns},
                                   {"kColumns", t.columns},
                                   {"kLayers", t.layers},
                                   {"kHoldsRows", t.holds_rows},
                                   {"kSteps", t.steps(work)},
                                   {"kStepBytes", t.step_bytes},
                                   {"kBurst", t.burst},
                                   {"kResident", t.resident},
                                   {"kCluster", t.cluster},
                                   {"kRun", t.run(work)},
                                   Constant::type("Result", format_as(result)),
                                   {"kKeepsResult", t.keeps_result(work)},
                                   {"kHasResidual", work.has_residual},
                                   {"kGroup", work.group},
                                   {"kPiece", t.piece(work)}}),
              t.shared(work), {{.columns = t.columns, .left_in_registers = t.holds_rows}});

  std::vector<std::string> sizes, arguments{"trigger", map_filter(text, halo, t)};
  for (Expr size : work.sizes) sizes.push_back(fmt::format("int({})", text.size(size)));
  for (Value part : halo.parts)
    arguments.push_back(map_part(text, part, t.patch(work), t.step_bytes));
  const std::string output = print_output(text, product, halo, t);
  return {product.moments ? t.blocks(work, problem.target)
                          : text.persist(t.grid(work), problem.target, t.cluster),
          t.footprint(work),
          fmt::format("halo::Block<Config, Epilogue>({}, {{{}}}, {{{}}}).run({})", kOwnWorker,
                      fmt::join(sizes, ", "), output, fmt::join(arguments, ", "))};
}

}  // namespace

const Form kHaloForm{"halo", offer, print};

}  // namespace cupola::cuda
