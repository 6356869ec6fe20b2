#include "cuda/tactics/common/factors.h"

#include <algorithm>

#include "cuda/jit/epilogue.h"

namespace cupola::cuda {
namespace {

Factors matmul_factors(Builder& b, const Node& node) {
  const std::span<const Expr> left = b.shape(node.operands[0]), right = b.shape(node.operands[1]);
  const size_t batch_axes = right.size() - 2;
  const Expr batches = element_count(right.first(batch_axes));
  const Expr rows = element_count(left.first(left.size() - 1).subspan(batch_axes));
  return {b.reshape(node.operands[0], {batches, rows, left.back()}),
          b.reshape(node.operands[1], {batches, right[batch_axes], right.back()})};
}

/// The left factor's rows are the windows. Repacking copies the image, never those.
Factors convolution_factors(Emitter& emitter, const Node& node, bool repack) {
  Builder& b = emitter.builder();
  const Expr groups = node.integer("groups");
  Value x = node.operands[0], filter = node.operands[1];
  Shape image = b.shape(x), window = b.shape(filter);
  const int64_t chunk = chunk_of(b.dtype(x));
  if (repack) {
    window.back() = round_up(window.back(), chunk);
    filter = b.pad(filter, window);
    Shape by_group = image;
    by_group.back() = groups;
    by_group.push_back(image.back() / groups);
    x = b.reshape(x, by_group);
    by_group.back() = window.back();
    image.back() = groups * window.back();
    x = b.reshape(b.pad(x, by_group), image);
    emitter.dense(x);
  }

  Shape low(image.size()), windows(node.type.shape.begin(), node.type.shape.end() - 1);
  const Expr rows = element_count(windows);
  const Expr taps = element_count(std::span(window).subspan(1, window.size() - 2));
  for (size_t axis = 1; axis + 1 < image.size(); ++axis) {
    low[axis] = node.sizes("padding")[axis - 1];
    image[axis] = image[axis] + low[axis] * 2;
    windows.push_back(window[axis]);
  }
  windows.push_back(image.back());
  x = b.add(Op::pad, {x}, {{"low", low}}, {.shape = image});
  x = b.add(Op::unfold, {x},
            {{"dilations", node.sizes("dilations")}, {"strides", node.sizes("strides")}},
            {.shape = windows});
  x = b.permute(b.reshape(x, {rows, taps, groups, window.back()}), {2, 0, 1, 3});
  filter = b.reshape(filter, {groups, window[0] / groups, taps, window.back()});
  const auto flat = [&](const Ints& order) {
    const Expr depth = taps * window.back();
    return Factors{b.reshape(b.permute(x, order), {groups, rows, depth}),
                   b.reshape(b.permute(filter, order), {groups, window[0] / groups, depth})};
  };
  // In a channels-first image it is a window's lines that may be whole chunks.
  const Factors by_channel = flat({0, 1, 3, 2});
  return is_in_memory(lower_factor(emitter, by_channel.left, chunk)) ? by_channel
                                                                     : flat({0, 1, 2, 3});
}

/// Makes zeros that a pad puts round an image part of the windows' own padding.
void absorb_pad(const Builder& b, Value& image, std::span<Window> windows) {
  const Node& pad = b[image];
  if (pad.op != Op::pad) return;
  const Shape &low = pad.sizes("low"), &inner = b.shape(pad.operands[0]), &outer = pad.type.shape;
  for (size_t axis = 0; axis < low.size(); ++axis) {
    const bool is_spatial = 0 < axis && axis + 1 < low.size();
    const bool only_grows = low[axis].is_constant() && low[axis].value() >= 0 &&
                            is_less(low[axis] + inner[axis], outer[axis] + 1);
    if (!only_grows || (!is_spatial && inner[axis] != outer[axis])) return;
  }
  for (size_t i = 0; i < windows.size(); ++i)
    windows[i].padding += static_cast<int>(low[i + 1].value());
  image = pad.operands[0];
}

/// Such a layer is a matmul.
bool is_pointwise_on_volumes(const Node& node, const Shape& filter) {
  const Shape ones(3, 1);
  return node.op == Op::convolution && node.integer("groups") == 1 &&
         node.sizes("strides") == ones && node.sizes("padding") == Shape(3, 0) &&
         Shape(filter.begin() + 1, filter.end() - 1) == ones;
}

bool is_dense_product(const Node& node) {
  if (node.op != Op::convolution) return node.op == Op::matmul;
  return node.integer("groups") == 1 ||
         !is_less(node.type.shape.back(), 4 * node.integer("groups"));
}

}  // namespace

bool suits_tensor_cores(const Node& node) { return is_dense_product(node) && atom_for(node); }

bool suits_any_atom(const Graph& graph, Value anchor) {
  return is_dense_product(graph[anchor]) && atom_for(graph, graph[anchor]);
}

bool has_atoms(const Problem& problem) {
  const Graph& graph = problem.region.graph;
  return std::ranges::all_of(graph.nodes, [&](const Node& node) {
    return (node.op != Op::matmul && node.op != Op::convolution) ||
           has_atom(problem.target, graph[node.operands[0]].type.dtype);
  });
}

Factors factors_of(Emitter& emitter, Value anchor, bool repack) {
  const Node& node = emitter.graph()[anchor];
  return node.op == Op::matmul ? matmul_factors(emitter.builder(), node)
                               : convolution_factors(emitter, node, repack);
}

std::string format_as(const Window& w) {
  return fmt::format("Window{{{}, {}, {}, {}}}", w.taps, w.stride, w.dilation, w.padding);
}

std::optional<Planar> as_planar(Emitter& emitter, Value anchor) {
  Builder& b = emitter.builder();
  const Node& node = b[anchor];
  if (node.op != Op::matmul && node.op != Op::convolution) return std::nullopt;
  Value image = node.operands[0];
  const Shape& filter = b.shape(node.operands[1]);
  const size_t spatial = is_pointwise_on_volumes(node, filter) ? 0 : filter.size() - 2;
  if (!emitter.is_weight(node.operands[1]) || spatial > (node.op == Op::matmul ? 0 : 2)) {
    return std::nullopt;
  }

  std::array<Window, 2> windows;
  const std::span own = std::span(windows).last(spatial);
  for (size_t i = 0; i < spatial; ++i) {
    const Shape given{filter[i + 1], node.sizes("strides")[i], node.sizes("dilations")[i],
                      node.sizes("padding")[i]};
    if (!std::ranges::all_of(given, &Expr::is_constant)) return std::nullopt;
    const auto at = [&](int j) { return static_cast<int>(given[j].value()); };
    own[i] = {at(0), at(1), at(2), at(3)};
  }
  if (spatial > 0) absorb_pad(b, image, own);

  Planar planar{.filter = b.reshape(node.operands[1],
                                    {filter[0], windows[0].taps, windows[1].taps, filter.back()}),
                .down = windows[0],
                .along = windows[1],
                .groups = node.op == Op::matmul ? 1 : node.integer("groups")};
  const bool is_pointwise =
      planar.is_pointwise() &&
      b.type(image).elements() / b.shape(image).back() == node.type.elements() / filter[0];
  const auto four_axes = [&](Shape shape) -> Shape {
    if (is_pointwise)
      return {1, 1, element_count(std::span(shape).first(shape.size() - 1)), shape.back()};
    if (spatial == 1) shape.insert(shape.begin() + 1, 1);
    return shape;
  };
  planar.image = b.reshape(image, four_axes(b.shape(image)));
  planar.result = four_axes(node.type.shape);
  return planar;
}

std::optional<Perceptron> as_perceptron(Emitter& emitter, const Values& anchors) {
  const Builder& b = emitter.builder();
  const std::optional<Planar> first = as_planar(emitter, anchors[0]),
                              second = as_planar(emitter, anchors[1]);
  const auto is_dense = [](const auto& layer) {
    return layer && layer->groups == 1 && layer->is_pointwise();
  };
  if (!is_dense(first) || !is_dense(second) || first->pixels() != second->pixels() ||
      b.dtype(anchors[0]) != b.dtype(anchors[1]) ||
      b.shape(second->filter)[3] != first->result[3] || !is_multiple(first->result[3], 2)) {
    return std::nullopt;
  }
  const Value hidden = look_through_reshapes(b.graph(), second->image);
  const std::optional<int> ops = activation_ops(emitter, hidden, anchors[0]);
  if (!ops) return std::nullopt;
  const auto size = [&](Value filter, int axis) {
    return static_cast<int>(b.shape(filter)[axis].value());
  };
  return Perceptron{*first,
                    *second,
                    hidden,
                    size(first->filter, 3),
                    size(first->filter, 0),
                    size(second->filter, 0),
                    *ops};
}

Operand pack_pairs(Emitter& emitter, Value right, bool steps_outside) {
  Builder& b = emitter.builder();
  const int64_t chunk = chunk_of(b.dtype(right));
  const Expr sixteens = b.shape(right)[0] / 16, steps = b.shape(right)[1] / (2 * chunk);
  // A column is 4 * (lane / 8) + 2 * accumulator + lane / 4 % 2, as interleave() has it, and a
  // place in a step is made of the chunk, lane % 4, and the place in a word.
  const Value digits = b.reshape(right, {sixteens, 4, 2, 2, steps, 2, 4, chunk / 4});
  return emitter.dense(b.permute(
      digits, steps_outside ? Ints{4, 0, 1, 3, 6, 2, 5, 7} : Ints{0, 4, 1, 3, 6, 2, 5, 7}));
}

}  // namespace cupola::cuda
