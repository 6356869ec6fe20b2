#include "ir/phases.h"

#include <algorithm>
#include <numeric>

#include "ir/analysis.h"
#include "ir/tangle.h"

namespace cupola {
namespace {

/// Each phase has a filter of its own, so with more the weights would outgrow what is saved.
constexpr int64_t kMostRepeats = 4, kMostPhases = 16;

/// Whether the views under `image` show each of its pixels `count` times along an axis.
bool repeats(const Graph& graph, Value image, size_t axis, int64_t count) {
  const Shape& shape = graph[image].type.shape;
  if (!is_multiple(shape[axis], count)) return false;
  Shape at;
  for (Expr size : shape) at.push_back(Expr::index(fmt::format("axis{}", at.size()), size));
  const Expr phase = Expr::index("phase", count);
  at[axis] = Expr::index("pixel", shape[axis] / count) * count + phase;
  for (int64_t tangle = 1;; image = graph[image].operands[0]) {
    if (std::ranges::none_of(at, [&](Expr x) { return x.depends_on(phase); })) return true;
    const Node& view = graph[image];
    if (category(view.op) != Category::view || view.op == Op::pad) return false;
    tangle *= tangle_of(graph, view);
    if (tangle > 8 * kMostTangle) return false;
    at = view_source(graph, view, at);
  }
}

/// Every `step`th element along an axis, from `start` on.
Value strided(Builder& b, Value x, size_t axis, int64_t start, int64_t step) {
  Shape shape = b.shape(x), starts(shape.size(), 0), steps(shape.size(), 1);
  shape[axis] = shape[axis] / step;
  starts[axis] = start;
  steps[axis] = step;
  return b.add(Op::slice, {x}, {{"starts", starts}, {"steps", steps}}, {.shape = shape});
}

}  // namespace

int64_t Phases::total() const {
  return std::accumulate(counts.begin(), counts.end(), int64_t{1}, std::multiplies());
}

std::optional<Phases> phases_of(const Graph& graph, const Node& convolution) {
  if (convolution.op != Op::convolution || convolution.integer("groups") != 1) return std::nullopt;
  const Shape& filter = graph[convolution.operands[1]].type.shape;
  Phases phases;
  bool has_fewer_taps = false;
  for (size_t i = 0; i + 2 < filter.size(); ++i) {
    const Expr padding = convolution.sizes("padding")[i];
    if (!filter[i + 1].is_constant() || !padding.is_constant() ||
        convolution.sizes("strides")[i] != 1 || convolution.sizes("dilations")[i] != 1) {
      return std::nullopt;
    }
    const int64_t reach = filter[i + 1].value() - 1;
    int64_t count = kMostRepeats;
    while (count > 1 && !(reach % count == 0 && is_multiple(padding * 2, count) &&
                          repeats(graph, convolution.operands[0], i + 1, count))) {
      --count;
    }
    phases.counts.push_back(count);
    phases.taps.push_back(reach / count + 1);
    has_fewer_taps |= reach / count < reach;
  }
  return has_fewer_taps && phases.total() <= kMostPhases ? std::optional(phases) : std::nullopt;
}

std::optional<Phases> summable_phases(const Graph& graph, const Node& convolution) {
  const bool is_allowed =
      convolution.attributes.contains("sums_taps") && convolution.integer("sums_taps") != 0;
  return is_allowed ? phases_of(graph, convolution) : std::nullopt;
}

Value without_repeated_pixels(Builder& builder, Value image, const Phases& phases) {
  for (size_t i = 0; i < phases.counts.size(); ++i)
    image = strided(builder, image, i + 1, 0, phases.counts[i]);
  return image;
}

Value summed_filters(Builder& builder, const Node& convolution, const Phases& phases) {
  const DType dtype = builder.dtype(convolution.operands[1]);
  Values filters{builder.cast(convolution.operands[1], compute_type(dtype))};
  for (size_t i = 0; i < phases.counts.size(); ++i) {
    const int64_t count = phases.counts[i];
    Values split;
    for (Value filter : filters) {
      for (int64_t phase = 0; phase < count; ++phase) {
        // So placed, each `count` taps read one pixel.
        Shape shape = builder.shape(filter), low(shape.size(), 0);
        shape[i + 1] = phases.taps[i] * count;
        low[i + 1] = (phase - convolution.sizes("padding")[i]) % count;
        const Value placed = builder.add(Op::pad, {filter}, {{"low", low}}, {.shape = shape});
        Value sum = strided(builder, placed, i + 1, 0, count);
        for (int64_t tap = 1; tap < count; ++tap)
          sum = builder.add(Op::add, {sum, strided(builder, placed, i + 1, tap, count)});
        split.push_back(sum);
      }
    }
    filters = std::move(split);
  }
  Shape shape = builder.shape(filters[0]);
  shape.insert(shape.begin(), 1);
  for (Value& filter : filters) filter = builder.reshape(builder.cast(filter, dtype), shape);
  return builder.concat(filters, 0);
}

}  // namespace cupola
