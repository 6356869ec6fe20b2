#include "passes/marks.h"

#include <algorithm>
#include <cmath>

#include "ir/analysis.h"
#include "passes/dequantized.h"
#include "passes/views.h"

namespace cupola {

Value Marks::of(Value is_nan) {
  if (!by_condition_.contains(is_nan)) by_condition_[is_nan] = b_.cast(is_nan, DType::u8);
  return by_condition_[is_nan];
}

/// Under the views, where the kernel that makes the mark can compute it.
Value Marks::is_clear(Value mark) {
  const Node& node = b_[mark];
  if (is_unpadded_view(node)) return b_.clone(node, {is_clear(node.operands[0])});
  return b_.add(Op::eq, {mark, b_.literal(0, node.type)});
}

Value Marks::apply(Value mark, Value clean) {
  const Type& type = b_.type(clean);
  return b_.add(Op::where,
                {b_.broadcast(is_clear(mark), type.shape), clean, b_.literal(NAN, type)});
}

Value Marks::bare(Value mark) const {
  const auto trimmed = [](Shape shape) {
    while (!shape.empty() && shape.back() == 1) shape.pop_back();
    return shape;
  };
  return look_through(b_.graph(), mark, [&](const Node& node) {
    return node.op == Op::reshape &&
           trimmed(node.type.shape) == trimmed(b_.shape(node.operands[0]));
  });
}

Value Marks::canonical(Value view) {
  const Value source = look_through_views(b_.graph(), view);
  const Type& type = b_.type(view);
  const auto read = strided_view(b_.graph(), view, [&](Value v) { return v == source; });
  if (!read) return view;
  for (auto [known, end] = readings_.equal_range(source); known != end; ++known) {
    const auto& [earlier, offset, strides] = known->second;
    if (b_.type(earlier) == type && offset == read->offset && strides == read->strides) {
      return earlier;
    }
  }
  if (type.elements() == b_.type(source).elements() && is_dense(read->strides, type.shape)) {
    view = b_.reshape(source, type.shape);
  }
  readings_.emplace(source, Reading{view, read->offset, read->strides});
  return view;
}

bool Marks::covers(Value outer, Value inner) const {
  outer = bare(outer);
  inner = bare(inner);
  if (outer == inner) return true;
  const auto [first, end] = covering_.equal_range(inner);
  if (std::any_of(first, end, [&](const auto& each) { return covers(outer, each.second); })) {
    return true;
  }
  if (!spreads_.contains(outer) || b_.shape(outer) != b_.shape(inner)) return false;
  const Spread& wide = spreads_.at(outer);
  const Spread narrow = inner == wide.source || !spreads_.contains(inner)
                            ? Spread{inner, std::vector<Window>(wide.windows.size()), true}
                            : spreads_.at(inner);
  const auto holds = [](const Window& a, const Window& b) {
    return a.stride == b.stride && a.padding >= b.padding &&
           a.size - a.padding >= b.size - b.padding;
  };
  return wide.source == narrow.source && std::ranges::equal(wide.windows, narrow.windows, holds);
}

Value Marks::either(Value first, Value second) {
  if (covers(first, second)) return first;
  if (covers(second, first)) return second;
  Shape shape = b_.shape(first);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) shape[axis] = b_.shape(second)[axis];
  }
  const Value both = b_.add(Op::bit_or, {b_.broadcast(first, shape), b_.broadcast(second, shape)});
  covering_.insert({{bare(first), both}, {bare(second), both}});
  return both;
}

Value Marks::joined(const Node& concat, const std::vector<std::optional<Value>>& parts) {
  const int64_t axis = concat.integer("axis");
  const auto is_by_row = [&](auto part) { return !part || b_.shape(*part).back() == 1; };
  const bool keeps_rows = axis + 1 < concat.type.rank() && std::ranges::all_of(parts, is_by_row);
  Values marks;
  for (const std::optional<Value>& part : parts) {
    Shape shape = b_.shape(concat.operands[marks.size()]);
    if (keeps_rows) shape.back() = 1;
    marks.push_back(part ? b_.broadcast(*part, shape) : b_.literal(0, {DType::u8, shape}));
  }
  return b_.concat(marks, axis);
}

Value Marks::through_view(const Node& view, Value mark) {
  Shape from = b_.shape(view.operands[0]);
  Node own = view;
  for (size_t axis = 0; view.op == Op::pad && axis < from.size(); ++axis) {
    const bool is_kept = view.sizes("low")[axis] == 0 && view.type.shape[axis] == from[axis];
    if (is_kept) own.type.shape[axis] = from[axis] = b_.shape(mark)[axis];
  }
  own.operands = {b_.broadcast(mark, from)};
  own.type.dtype = DType::u8;
  return canonical(without_repeats(b_, simplest_view(b_, own)));
}

Value Marks::along(Value mark, const Shape& shape, const Ints& axes) {
  Shape full = b_.shape(mark);
  Ints varying;
  for (int64_t axis : axes) {
    if (full[axis] == 1 && shape[axis].range().min > 0) continue;
    full[axis] = shape[axis];
    varying.push_back(axis);
  }
  if (varying.empty()) return mark;
  const std::pair key(b_.broadcast(mark, full), varying);
  if (!reductions_.contains(key)) {
    const Value result = reduced(key.first, varying);
    reductions_[key] = result;
    covering_.emplace(bare(mark), result);
  }
  return reductions_[key];
}

Value Marks::reduced(Value mark, const Ints& axes) {
  const Node& node = b_[mark];
  const int64_t last = node.type.rank() - 1;
  Shape shape = node.type.shape;
  for (int64_t axis : axes) shape[axis] = 1;

  const auto before_reshape = [&](Value under, const Ints& own) {
    Shape from = b_.shape(under);
    const Value result = along(under, from, own);
    for (int64_t axis : own) from[axis] = 1;
    return b_.reshape(b_.broadcast(result, from), shape);
  };
  if (const Value under = bare(mark); under != mark && axes.back() < b_.type(under).rank()) {
    return before_reshape(under, axes);
  }
  const auto spread = spreads_.find(mark);
  if (spread != spreads_.end() && spread->second.is_whole && axes[0] > 0 &&
      element_count(std::span(shape).subspan(1)) == 1) {
    const Ints all = identity_order(node.type.rank());
    const Value source = spread->second.source;
    return along(source, b_.shape(source), {all.begin() + 1, all.end()});
  }
  // In the shape that a norm has, so that its kernel can take this in.
  const bool is_of_rows = axes == Ints{last};
  if (is_of_rows && node.op == Op::reshape) {
    const Shape& from = b_.shape(node.operands[0]);
    if (!from.empty() && from.back() == node.type.shape.back()) {
      return before_reshape(node.operands[0], {std::ssize(from) - 1});
    }
  }
  if (is_of_rows && node.op == Op::concat && node.integer("axis") == last) {
    std::optional<Value> any;
    for (Value part : node.operands) {
      if (b_[part].op == Op::literal) continue;
      const Value few = b_[part].op == Op::broadcast ? b_[part].operands[0] : part;
      const Value rows = along(few, b_.shape(part), axes);
      any = any ? either(*any, rows) : rows;
    }
    if (any) return *any;
  }
  return b_.reduce(Op::max, mark, axes);
}

std::optional<Value> Marks::in_windows(const Node& node, Value mark) {
  const Shape &image = b_.shape(node.operands[0]), &filter = b_.shape(node.operands.back());
  const bool is_pool = node.op == Op::pool;
  Shape from = b_.shape(mark), to = from;
  Spread spread{mark, {}, true};
  bool is_plain = true, is_uniform = true;
  for (size_t i = 0; i + 2 < image.size(); ++i) {
    const Shape given{is_pool ? node.sizes("window")[i] : filter[i + 1], node.sizes("strides")[i],
                      node.sizes("padding")[i], node.sizes("dilations")[i]};
    if (!std::ranges::all_of(given, &Expr::is_constant)) return std::nullopt;
    const Window w{given[0].value(), given[1].value(), given[2].value(), given[3].value()};
    const Expr pixels = image[i + 1], results = node.type.shape[i + 1];
    const Expr last_start = (results - 1) * w.stride - w.padding;
    is_uniform &= from[i + 1] == 1 && pixels.range().min > 0;
    is_plain &= w.dilation == 1 && 0 <= w.padding && w.padding < w.size &&
                (!is_pool || is_less(last_start, pixels));
    spread.is_whole &= w.size >= w.stride && ((!is_pool && w.padding + 1 >= w.stride) ||
                                              is_less(pixels - 1, last_start + w.size));
    spread.windows.push_back(w);
    from[i + 1] = pixels;
    to[i + 1] = results;
  }
  const bool is_pointwise = from == to && spread.windows == std::vector<Window>(image.size() - 2);
  if (is_pointwise || (is_plain && is_uniform)) return mark;
  spread.source = b_.broadcast(mark, from);
  if (!is_plain) return pooled(spread.source, spread.windows, to);

  if (const auto under = spreads_.find(mark); under != spreads_.end() && under->second.is_whole) {
    spread.source = under->second.source;
    for (size_t i = 0; i < spread.windows.size(); ++i) {
      const Window inner = under->second.windows[i], outer = spread.windows[i];
      spread.windows[i] = {(outer.size - 1) * inner.stride + inner.size,
                           outer.stride * inner.stride,
                           outer.padding * inner.stride + inner.padding};
    }
  }
  const Value result = pooled(spread.source, spread.windows, to);
  spreads_.emplace(result, std::move(spread));
  return result;
}

/// Large windows take one axis at a time.
Value Marks::pooled(Value mark, const std::vector<Window>& windows, const Shape& shape) {
  constexpr int64_t kMostTaps = 64;
  const auto pool = [&](Value x, size_t first, size_t end) {
    Shape sizes(windows.size(), 1), strides = sizes, dilations = sizes, padding(windows.size());
    Shape result = b_.shape(x);
    for (size_t i = first; i < end; ++i) {
      sizes[i] = windows[i].size;
      strides[i] = windows[i].stride;
      padding[i] = windows[i].padding;
      dilations[i] = windows[i].dilation;
      result[i + 1] = shape[i + 1];
    }
    return b_.add(Op::pool, {x},
                  {{"combine", "max"},
                   {"dilations", dilations},
                   {"padding", padding},
                   {"strides", strides},
                   {"window", sizes}},
                  {.shape = result});
  };
  int64_t taps = 1;
  for (const Window& window : windows) taps *= window.size;
  if (taps <= kMostTaps) return pool(mark, 0, windows.size());
  for (size_t i = 0; i < windows.size(); ++i) mark = pool(mark, i, i + 1);
  return mark;
}

}  // namespace cupola
