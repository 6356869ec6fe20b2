// The form of a convolution on very few channels: kernels/gemm/stem.cuh.

#include "cuda/tactics/gemm/stem.h"

#include <algorithm>
#include <bit>

namespace cupola::cuda {
namespace {

constexpr int kTileWidth = 16;

struct StemTiling {
  int warps, lines, columns;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StemTiling, warps, lines, columns)

struct Stem : StemWork {
  [[nodiscard]] int patch_pixels(const StemTiling& t) const {
    return planar.down.reach(t.warps * t.lines) * planar.along.reach(kTileWidth);
  }
  [[nodiscard]] Expr blocks(const StemTiling& t) const {
    const auto tiles = [&](int axis, int tile) {
      const Window& window = pool[axis - 1];
      return ceil_div(pooled[axis], (tile - window.span()) / window.stride + 1);
    };
    return pooled[0] * tiles(1, t.warps * t.lines) * tiles(2, kTileWidth) *
           ceil_div(pooled[3], t.columns);
  }
  [[nodiscard]] SharedLayout shared(const StemTiling& t) const {
    const SharedType element = SharedType::of(dtype);
    const int pitch = (kTileWidth - 1) * planar.along.stride * channels + line_steps * atom.depth;
    const SharedArrays factors{
        {"filter", SharedType::packed_pair(), t.columns / 16, planar.down.taps, line_steps},
        {"patch", element, planar.down.reach(t.warps * t.lines), pitch}};
    // With this pitch, adjacent pixels share no bank.
    const SharedArray activated{"activated", element, has_pool ? t.warps * t.lines : 0, kTileWidth,
                                t.columns | 16};
    return {{}, factors, {activated}};
  }
  [[nodiscard]] Footprint footprint(const StemTiling& t) const {
    return {32 * t.warps, shared(t).bytes(), 1, 2};
  }
  [[nodiscard]] Counts counts(const StemTiling& t, const Bindings& usual) const {
    const double results = t.warps * t.lines * kTileWidth * t.columns;
    return {.kernel = "gemm/stem",
            .footprint = footprint(t),
            .tiles = blocks(t).evaluate(usual),
            .at_once = std::max(16 / t.warps, 2),
            .warps = t.warps,
            .flops = 2 * results * steps() * atom.depth,
            .rate = atom.rate,
            .shared_bytes = 512. * steps() * t.warps * (t.lines + t.columns / 16.),
            .instructions = patch_pixels(t) * (10. + 4 * channels) / (32 * t.warps),
            .input_bytes = 1. * patch_pixels(t) * channels * SharedType::of(dtype).bytes,
            .weight_bytes = 32. * steps() * t.columns,
            .steps = 1. * steps(),
            .results = has_pool ? results / 4 : results,
            .partial_sums = has_pool ? results : 0};
  }
};

/// Adds a pool whose windows are small enough that tiles need not overlap by much.
std::optional<StemWork> with_pool(StemWork stem, const Node& pool) {
  constexpr int kWidestWindow = 4;
  if (pool.type.shape.size() != 4 || !is_multiple(pool.type.shape[3], chunk_of(stem.dtype)))
    return std::nullopt;
  for (size_t i = 0; i < 2; ++i) {
    const Shape given{pool.sizes("window")[i], pool.sizes("strides")[i], pool.sizes("dilations")[i],
                      pool.sizes("padding")[i]};
    if (!std::ranges::all_of(given, &Expr::is_constant)) return std::nullopt;
    const auto at = [&](int j) { return static_cast<int>(given[j].value()); };
    stem.pool[i] = {at(0), at(1), at(2), at(3)};
    if (stem.pool[i].span() > kWidestWindow) return std::nullopt;
  }
  stem.pooled = pool.type.shape;
  stem.has_pool = true;
  return stem;
}

/// A pool wastes less of a tall tile.
std::vector<StemTiling> shapes(bool has_pool) {
  if (has_pool) return {{5, 1, 64}, {9, 1, 64}, {5, 2, 64}, {8, 2, 64}, {5, 3, 32}, {6, 3, 64}};
  return {{4, 1, 64}, {7, 1, 64}, {8, 1, 64}, {4, 2, 64}, {8, 2, 64}, {4, 2, 32}, {7, 2, 32}};
}

std::vector<Offer> offer(const Product& product, Emitter& emitter, const Setting& setting) {
  const std::optional<StemWork> work = find_stem(product, emitter);
  if (!work || work->steps() > 48) return {};
  const Stem stem{*work};
  std::vector<Offer> offers;
  for (const auto& [warps, lines, most] : shapes(stem.has_pool)) {
    const StemTiling t{warps, lines, (balanced(stem.planar.result[3], most) + 15) / 16 * 16};
    const Footprint footprint = stem.footprint(t);
    const int64_t pixels_each = tiles_over(stem.patch_pixels(t), footprint.threads);
    if (footprint.shared_bytes > half_of_shared(setting.target()) ||
        pixels_each * stem.channels > 96) {
      continue;
    }
    offers.push_back(
        {t, setting.cost.estimate(stem.counts(t, setting.usual)), footprint, t.columns});
  }
  return offers;
}

/// Defines the type Output, and returns its arguments.
std::string print_output(Instantiation& text, const Product& product, const Stem& stem) {
  if (!product.pool) {
    std::string epilogue = print_epilogue(
        text, "Epilogue", {product.outputs, 1, 1, stem.planar.pixels(), stem.pooled[3]}, 1);
    text.out().line("using Output = stem::Store<Config, Epilogue>;");
    return epilogue;
  }
  const auto [activation, epilogue] = print_round_pool(text, product, stem);
  const std::vector arguments{text.size(stem.pooled[1]), text.size(stem.pooled[2]), activation,
                              epilogue};
  text.out().line("using Output = stem::Pool<Config, {}, Activation, Epilogue>;",
                  text.emitter().builder().dtype(*product.pool));
  return fmt::format("{{{}}}", fmt::join(arguments, ", "));
}

Member print(const Product& product, const Json& tiling, Instantiation& text, const Problem&) {
  const auto t = tiling.get<StemTiling>();
  Emitter& emitter = text.emitter();
  const Stem stem{find_stem(product, emitter).value()};
  const auto& [image, filter, down, along, groups, result] = stem.planar;
  const Footprint footprint = stem.footprint(t);
  text.config(stem.atom,
              {{"kDown", down},
               {"kAlong", along},
               {"kChannels", stem.channels},
               {"kResultColumns", result[3]},
               {"kColumns", t.columns},
               {"kLines", t.lines},
               {"kTileHeight", t.warps * t.lines},
               {"kPoolDown", stem.pool[0]},
               {"kPoolAlong", stem.pool[1]},
               {"kSplit", 1},
               {"kDepthGroups", 1},
               {"kThreads", footprint.threads}},
              stem.shared(t));

  const Value weights = padded_filter(emitter.builder(), stem, t.columns);
  const auto [sizes, pixels] = print_image(text, stem);
  const std::vector arguments{sizes, pixels,
                              text.pointer("const void", pack_pairs(emitter, weights, false)),
                              print_output(text, product, stem)};
  return {stem.blocks(t), footprint,
          fmt::format("stem::run<Config, Output>(tile, {}, trigger)", fmt::join(arguments, ", "))};
}

}  // namespace

std::optional<StemWork> find_stem(const Product& product, Emitter& emitter) {
  const std::optional<Planar> planar = as_planar(emitter, product.anchor);
  if (!planar || planar->groups != 1 || planar->is_pointwise() || planar->along.dilation != 1) {
    return std::nullopt;
  }
  const DType dtype = emitter.builder().dtype(planar->image);
  const Shape& filter = emitter.builder().shape(planar->filter);
  const int64_t chunk = chunk_of(dtype);
  int64_t channels = std::max<int64_t>(std::bit_ceil<uint64_t>(filter[3].value()), chunk / 4);
  while (channels * planar->along.stride % chunk != 0) channels *= 2;
  if (channels > chunk) return std::nullopt;
  StemWork stem{*planar, *atom_for(emitter.graph(), emitter.graph()[product.anchor]), dtype,
                static_cast<int>(channels),
                static_cast<int>(tiles_over(channels * planar->along.taps, 2 * chunk))};
  if (!product.pool) return stem;
  const DType result = emitter.builder().dtype(product.outputs[0]);
  return result == dtype || is_narrow(result) ? with_pool(stem, emitter.graph()[*product.pool])
                                              : std::nullopt;
}

Value padded_filter(Builder& b, const StemWork& stem, int tile_columns) {
  const auto& [image, filter, down, along, groups, result] = stem.planar;
  const Expr columns = round_up(result[3], tile_columns), line = stem.line_steps * stem.atom.depth;
  Value weights = b.pad(filter, {columns, down.taps, along.taps, stem.channels});
  weights = b.reshape(weights, {columns, down.taps, along.taps * stem.channels});
  return b.reshape(b.pad(weights, {columns, down.taps, line}), {columns, line * down.taps});
}

std::array<std::string, 2> print_image(Instantiation& text, const StemWork& stem) {
  Builder& b = text.emitter().builder();
  const Shape &input = b.shape(stem.planar.image), &result = stem.planar.result;
  const Value pixels = b.reshape(stem.planar.image, {1, input[0] * input[1] * input[2], input[3]});
  const std::vector sizes{text.size(input[1]), text.size(input[2]), text.size(result[1]),
                          text.size(result[2])};
  return {fmt::format("{{{}}}", fmt::join(sizes, ", ")),
          print_factor(text, "Image", lower_factor(text.emitter(), pixels, stem.channels),
                       {.may_copy = false})};
}

std::array<std::string, 2> print_round_pool(Instantiation& text, const Product& product,
                                            const StemWork& stem) {
  const Values& activated = text.emitter().graph()[product.pool.value()].operands;
  const Expr pixels = element_count(std::span(stem.pooled).first(3)), columns = stem.pooled[3];
  return {print_activation(text, "Activation", {activated, 1, 1, stem.planar.pixels(), columns}),
          print_epilogue(text, "Epilogue", {product.outputs, 1, 1, pixels, columns, activated}, 0)};
}

const Form kStemForm{"stem", offer, print};

}  // namespace cupola::cuda
