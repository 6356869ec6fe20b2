// A Fourier transform as the kernel of fourier/stockham.cuh, once for each axis. The first computes
// the scalar work before the transform, and the last that after it.

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/backend.h"
#include "cuda/hardware.h"
#include "cuda/tactics/fourier/sides.h"
#include "cuda/tactics/tactics.h"
#include "ir/fourier.h"

namespace cupola::cuda {
namespace {

/// Registers set these limits.
constexpr int kLargestRadix = 16, kLargestPrime = 31, kMostTileBytes = 128 << 10;
constexpr int kMostThreads = 512;

/// The fewest factors that are each at most `largest` or a prime, and of those the most even.
std::optional<std::vector<int>> radices_of(int points, int largest) {
  if (points == 1) return std::vector<int>();
  std::optional<std::vector<int>> best;
  for (int radix = 2; radix <= std::min(points, largest); ++radix) {
    bool is_prime = true;
    for (int factor = 2; factor < radix; ++factor) is_prime &= radix % factor != 0;
    if (points % radix != 0 || (radix > kLargestRadix && !is_prime)) continue;
    auto radices = radices_of(points / radix, radix);
    if (!radices || (best && radices->size() + 1 >= best->size())) continue;
    radices->insert(radices->begin(), radix);
    best = radices;
  }
  return best;
}

/// The kernel for a transform of one axis.
struct Pass {
  /// None if the line does not suit, or if the kernel cannot store `roots`.
  static std::optional<Pass> of(const Emitter& emitter, Value value, const Values& roots) {
    const Fourier f(emitter.graph(), emitter.graph()[value]);
    const DType dtype = emitter.graph()[value].type.dtype;
    const Expr size = f.shape[f.axes[0]];
    if (!size.is_constant() || size.value() > kMostTileBytes) return std::nullopt;
    const auto length = static_cast<int>(size.value());
    const bool is_halved = length % 2 == 0 && f.takes_complex() != f.gives_complex();
    const int points = is_halved ? length / 2 : length;
    const auto radices = radices_of(points, kLargestPrime);
    if (!radices || 2 * size_of(dtype) * points > kMostTileBytes) return std::nullopt;
    std::optional<Side> output = Side::after(emitter, value, roots);
    if (!output) return std::nullopt;
    return Pass{f.transform,
                dtype,
                length,
                points,
                *radices,
                element_count(f.shape) / length,
                Side::before(emitter, value),
                *std::move(output)};
  }

  [[nodiscard]] bool is_across() const { return input.is_across() || output.is_across(); }

  /// A block has about `tile` points, and twice that if its lines lie side by side.
  void divide(int tile) {
    if (is_across()) tile *= 2;
    const int point_bytes = 2 * static_cast<int>(size_of(dtype));
    tile = std::min(tile, kMostTileBytes / point_bytes);
    lines = static_cast<int>(std::bit_floor<unsigned>(std::max(tile / std::max(points, 4), 1)));
    const int largest = radices.empty() ? 1 : radices.front();
    const int share = largest * std::max(kLargestRadix / largest, 1);
    const int threads =
        std::min((lines * points + 32 * share - 1) / (32 * share) * 32, kMostThreads);
    const SharedType point{dtype == DType::f32 ? "fourier::Complex<f32>" : "fourier::Complex<f64>",
                           point_bytes};
    shared = {{{"lines", point, lines, (points + points / 16 + 1) | 1}}};
    const int registers = lines * points / threads * point_bytes / 4 + 48;
    footprint = {threads, shared.bytes(), 1, std::clamp(65536 / registers / threads, 1, 8)};
  }

  [[nodiscard]] double microseconds(const Problem& problem) const {
    const Target& target = problem.target;
    const auto count = static_cast<double>(all_lines.evaluate(problem.usual));
    const double line_bytes = 2. * points * static_cast<double>(size_of(dtype));
    const double busy = std::clamp(count / lines, 1., 1. * target.multiprocessors);
    const double moving =
        2 * count * line_bytes / (hardware_of(target).rates.bytes_a_microsecond * busy);
    // Short runs of memory, and few blocks on a multiprocessor, each leave the memory idle.
    const double idle = (is_across() ? 3. / lines : 0) +
                        1. / std::max(blocks_fitting(footprint.shared_bytes, target), 1);
    return kLaunchMicroseconds + static_cast<double>(radices.size()) + moving * (1.1 + idle);
  }

  Transform transform;
  DType dtype;
  int length, points;
  std::vector<int> radices;
  Expr all_lines;
  Side input, output;

  int lines = 0;
  SharedLayout shared = {};
  Footprint footprint{};
};

void emit(const Pass& pass, Emitter& emitter) {
  Instantiation text(emitter);
  text.include("core/scalar.cuh");
  text.include("fourier/stockham.cuh");
  text.config(pass.dtype,
              {{"kTransform", fmt::format("fourier::Transform::{}", pass.transform)},
               {"kLength", pass.length},
               {"kPoints", pass.points},
               {"kLines", pass.lines},
               {"kThreads", pass.footprint.threads},
               {"kReadsAcross", pass.input.is_across()},
               {"kWritesAcross", pass.output.is_across()}},
              pass.shared);
  const std::vector<std::string> arguments{text.size(pass.all_lines),
                                           pass.input.print(text, "Input"),
                                           pass.output.print(text, "Output")};
  Writer& out = text.out();
  std::move(text).launch(ceil_div(pass.all_lines, pass.lines), pass.footprint, [&] {
    out.line("fourier::Lines<Config>().run<{}>({});", fmt::join(pass.radices, ", "),
             fmt::join(arguments, ", "));
  });
}

/// Calls `visit(pass, roots)` for each axis in turn, and says whether all suit.
template <class Visit>
bool for_each_pass(const Region& region, Emitter& emitter, const Visit& visit) {
  const Value anchor = region.anchors()[0];
  // A gather's two loads, and its check of the index, would hold up each point in turn. So it is
  // stored first, in the order of axes that is then read.
  const auto is_gather = [&](Value value) {
    const auto reorders = [](const Node& x) { return x.op == Op::permute || x.op == Op::reshape; };
    return emitter.graph()[look_through(emitter.graph(), value, reorders)].op == Op::gather;
  };
  const auto is_leaf = [&](Value value) {
    return is_gather(value) || emitter.graph()[value].op == Op::input;
  };
  for (Value leaf : extract(emitter.graph(), {anchor}, is_leaf).leaves) {
    if (is_gather(leaf)) emitter.dense(leaf);
  }

  const Values steps = axis_by_axis(emitter.builder(), anchor);
  emitter.replace(anchor, steps.back());
  for (Value step : steps) {
    const Values roots = step == steps.back() ? region.graph.outputs : Values{step};
    std::optional<Pass> pass = Pass::of(emitter, step, roots);
    if (!pass) return false;
    visit(*pass, roots);
  }
  return true;
}

std::vector<Proposal> propose(const Problem& problem) {
  if (!problem.region.anchor(Op::fourier)) return {};
  Emitter scratch(backend(), problem);
  std::vector<Pass> passes;
  const auto keep = [&](const Pass& pass, const Values& roots) {
    passes.push_back(pass);
    for (Value root : roots) scratch.result(root);
  };
  if (!for_each_pass(problem.region, scratch, keep)) return {};

  std::vector<Proposal> proposals;
  std::vector<int> previous;
  for (int tile : {256, 1024, 2048, 4096, 8192}) {
    double microseconds = 0;
    std::vector<int> lines;
    for (Pass& pass : passes) {
      pass.divide(tile);
      if (pass.footprint.shared_bytes > problem.target.shared_bytes) return proposals;
      microseconds += pass.microseconds(problem);
      lines.push_back(pass.lines);
    }
    if (std::exchange(previous, lines) != lines)
      proposals.push_back({{{"tile", tile}}, microseconds});
  }
  return proposals;
}

void build(const Problem& problem, const Json& config, Emitter& emitter) {
  for_each_pass(problem.region, emitter, [&](Pass& pass, const Values& /*roots*/) {
    pass.divide(config.at("tile"));
    emit(pass, emitter);
  });
}

/// A run that does not end in the work on the parts would only repeat the proposals for one region.
std::vector<Proposal> propose_with_parts(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  const std::optional<Value> anchor = problem.region.anchor(Op::fourier);
  const auto is_reduction = [](const Node& node) { return node.op == Op::reduce; };
  const bool applies = anchor && std::ranges::none_of(graph.nodes, is_reduction) &&
                       graph[graph.outputs[0]].type.shape != graph[*anchor].type.shape;
  return applies ? propose(problem) : std::vector<Proposal>();
}

}  // namespace

const Tactic kStockham{"fourier", propose, build};
const Tactic kStockhamWithParts{"fourier_parts", propose_with_parts, build, 2};

}  // namespace cupola::cuda
