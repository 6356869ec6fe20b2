// The form of a first layer and its max pool for Hopper: kernels/gemm/swept_stem.cuh.

#include <algorithm>

#include "cuda/tactics/gemm/stem.h"

namespace cupola::cuda {
namespace {

constexpr int kThreads = 256, kColumns = 64;
/// What a thread has registers for.
constexpr int kMostSteps = 16;
/// A shorter strip does not pay for its weights and its first lines.
constexpr int kLeastHeight = 3;

struct Strip {
  int pixels;         ///< Of the convolution's result, along a line.
  int height, width;  ///< Of the pool's.
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Strip, pixels, height, width)

bool suits(const StemWork& stem) {
  const auto& [down, along] = stem.pool;
  return stem.has_pool && is_half(stem.dtype) && stem.steps() <= kMostSteps &&
         stem.line_steps <= 2 && stem.channels * stem.planar.along.stride == chunk_of(stem.dtype) &&
         stem.planar.down.stride <= 2 && stem.planar.down.dilation == 1 && down.stride == 2 &&
         down.dilation == 1 && along.dilation == 1 && along.padding < along.taps &&
         (down.taps == 2 || down.taps == 3);
}

Expr blocks_of(const StemWork& stem, const Strip& t) {
  const Shape& pooled = stem.pooled;
  return pooled[0] * ceil_div(pooled[1], t.height) * ceil_div(pooled[2], t.width) *
         ceil_div(pooled[3], kColumns);
}

SharedLayout shared_of(const StemWork& stem, const Strip& t) {
  const SharedType element = SharedType::of(stem.dtype);
  const auto chunk = static_cast<int>(chunk_of(stem.dtype));
  // With this pitch, a warp's words of the maxima share no bank.
  return {{{"lines", SharedType::stage(t.pixels * stem.line_steps / 4), stem.planar.down.reach(3)},
           {"maxima", element, t.pixels, kColumns + chunk}}};
}

Footprint footprint_of(const StemWork& stem, const Strip& t) {
  return {kThreads, shared_of(stem, t).bytes(), 1, 2};
}

Counts counts_of(const StemWork& stem, const Strip& t, const Bindings& usual) {
  const Footprint footprint = footprint_of(stem, t);
  const double lines = stem.pool[0].reach(t.height), wgmmas = lines * stem.steps();
  const double loaded = lines * stem.planar.down.stride * t.pixels;
  const double results = t.height * t.width * kColumns;
  return {.kernel = "gemm/swept_stem",
          .footprint = footprint,
          .tiles = blocks_of(stem, t).evaluate(usual),
          .at_once = footprint.resident,
          .warps = kThreads / 32,
          .flops = 2 * wgmmas * kColumns * t.pixels * stem.atom.depth,
          .rate = stem.atom.rate,
          .shared_bytes = wgmmas * t.pixels * 32,
          .instructions = lines * t.pixels + (50 * loaded + 8 * results) / kThreads,
          .input_bytes = loaded * kAlignment,
          .weight_bytes = 32. * stem.steps() * kColumns,
          .steps = lines,
          .barriers = lines,
          .blocking_loads = 2,
          .results = results};
}

/// Lines of at most `most` pixels, evened out. One that spans the image needs no padding.
Strip across(const StemWork& stem, int most, const Bindings& usual) {
  const Window& along = stem.pool[1];
  const Expr pixels = stem.planar.result[2], pooled = stem.pooled[2];
  const auto whole = [](int64_t count) { return static_cast<int>(tiles_over(count, 16) * 16); };
  if (pixels.is_constant() && pixels.value() <= most)
    return {whole(pixels.value()), 0, static_cast<int>(pooled.value())};
  const int width = balanced(pooled.evaluate(usual), (most - along.span()) / along.stride + 1);
  return {whole(along.reach(width)), 0, width};
}

std::vector<Offer> offer(const Product& product, Emitter& emitter, const Setting& setting) {
  if (!product.pool || !hardware_of(setting.target()).has.wgmma) return {};
  const std::optional<StemWork> stem = find_stem(product, emitter);
  if (!stem || !suits(*stem) || element_count(stem->pooled).evaluate(setting.usual) == 0) return {};
  const int64_t height = stem->pooled[1].evaluate(setting.usual);
  std::vector<Offer> offers;
  for (int most : {128, 64}) {
    Strip t = across(*stem, most, setting.usual);
    if (t.pixels == 0 || shared_of(*stem, t).bytes() > half_of_shared(setting.target())) continue;
    t.height = static_cast<int>(height);
    const int64_t whole = blocks_of(*stem, t).evaluate(setting.usual);
    const int at_once = setting.target().multiprocessors * footprint_of(*stem, t).resident;
    // The strips that just fit some waves.
    for (int waves : {1, 2, 4}) {
      const int64_t cuts = std::max<int64_t>(int64_t{waves} * at_once / whole, 1);
      t.height = static_cast<int>(tiles_over(height, cuts));
      const auto is_same = [&](const Offer& other) { return other.tiling == Json(t); };
      if (t.height < kLeastHeight || std::ranges::any_of(offers, is_same)) continue;
      offers.push_back({t, setting.cost.estimate(counts_of(*stem, t, setting.usual)),
                        footprint_of(*stem, t), kColumns});
    }
  }
  return offers;
}

Member print(const Product& product, const Json& tiling, Instantiation& text, const Problem&) {
  const auto t = tiling.get<Strip>();
  Builder& b = text.emitter().builder();
  const StemWork stem = find_stem(product, text.emitter()).value();
  text.config(stem.atom,
              {{"kDown", stem.planar.down},
               {"kAlong", stem.planar.along},
               {"kPoolDown", stem.pool[0]},
               {"kPoolAlong", stem.pool[1]},
               {"kChannels", stem.channels},
               {"kResultColumns", stem.pooled[3]},
               {"kPixels", t.pixels},
               {"kStripHeight", t.height},
               {"kStripWidth", t.width}},
              shared_of(stem, t),
              {{.columns = t.pixels / 2, .left_in_registers = true},
               {.name = "first_wgmma",
                .columns = t.pixels / 2,
                .left_in_registers = true,
                .overwrites = true}});

  // A channel is 2 * (lane / 4) + the fragment's half, and a place in a step is made of the chunk,
  // lane % 4, and the place in a word.
  const Value filter = padded_filter(b, stem, kColumns);
  const Value digits = b.reshape(filter, {b.shape(filter)[0] / 16, 8, 2, stem.steps(), 2, 4, 2});
  const std::string weights =
      text.pointer("const void", text.emitter().dense(b.permute(digits, {0, 3, 1, 5, 4, 2, 6})));
  const auto [sizes, image] = print_image(text, stem);
  const auto [activation, epilogue] = print_round_pool(text, product, stem);
  const std::vector arguments{sizes, text.size(stem.pooled[1]), text.size(stem.pooled[2]), image,
                              epilogue};
  return {blocks_of(stem, t), footprint_of(stem, t),
          fmt::format("swept_stem::Block<Config, Image, Activation, Epilogue>(tile, {})"
                      ".run({}, {}, trigger)",
                      fmt::join(arguments, ", "), weights, activation)};
}

}  // namespace

const Form kSweptStemForm{"swept_stem", offer, print};

}  // namespace cupola::cuda
