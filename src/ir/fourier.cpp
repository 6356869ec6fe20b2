#include "ir/fourier.h"

#include <algorithm>
#include <array>

#include "base/check.h"

namespace cupola {
namespace {

constexpr std::array<std::string_view, 4> kNames{"forward", "inverse", "from_real", "to_real"};

}  // namespace

std::string_view format_as(Transform transform) { return kNames[static_cast<size_t>(transform)]; }

Transform parse_transform(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  require<Error>(found != kNames.end(), "unknown transform {:?}", name);
  return static_cast<Transform>(found - kNames.begin());
}

Fourier::Fourier(const Graph& graph, const Node& node)
    : transform(parse_transform(node.text("transform"))),
      axes(node.ints("axes")),
      shape(gives_complex() ? graph[node.operands[0]].type.shape : node.type.shape) {
  if (takes_complex() && gives_complex() && !shape.empty()) shape.pop_back();
}

Values axis_by_axis(Builder& b, Value fourier) {
  const Node& node = b[fourier];
  const Fourier whole(b.graph(), node);
  if (whole.axes.size() == 1) return {fourier};
  Ints axes = whole.axes;
  if (!whole.takes_complex()) std::ranges::reverse(axes);
  const Transform complex = !whole.takes_complex()   ? Transform::forward
                            : !whole.gives_complex() ? Transform::inverse
                                                     : whole.transform;
  Values steps;
  for (int64_t axis : axes) {
    const Transform own = axis == whole.axes.back() ? whole.transform : complex;
    steps.push_back(b.add(Op::fourier, {steps.empty() ? node.operands[0] : steps.back()},
                          {{"axes", Shape{axis}}, {"transform", std::string(format_as(own))}},
                          node.type));
  }
  return steps;
}

}  // namespace cupola
