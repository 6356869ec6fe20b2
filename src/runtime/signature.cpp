#include "runtime/signature.h"

#include <algorithm>

#include "base/check.h"

namespace cupola {
namespace {

std::string describe(Range range) {
  return range.max == Range::kUnbounded ? fmt::format("at least {}", range.min)
                                        : fmt::format("from {} to {}", range.min, range.max);
}

}  // namespace

Signature::Signature(const Plan& plan)
    : types_(plan.inputs), names_(plan.input_names), written_(types_.size()) {
  for (const auto& [output, input] : plan.overwrites) written_.at(input) = true;
  require(names_.size() == types_.size(), "each input needs a name");
  const auto has_source = [&](Expr symbol) {
    return std::ranges::find(sources_, symbol, &Source::symbol) != sources_.end();
  };
  for (size_t input = 0; input < types_.size(); ++input) {
    for (size_t axis = 0; axis < types_[input].shape.size(); ++axis) {
      const Expr size = types_[input].shape[axis];
      if (size.variables().size() != 1 || has_source(size.variables()[0])) continue;
      const Expr symbol = size.variables()[0];
      if (const std::optional<Expr> scale = stride_along(size, symbol); scale && *scale != 0) {
        sources_.push_back({symbol, input, axis, scale->value(), (size - *scale * symbol).value()});
      }
    }
  }
  for (size_t input = 0; input < types_.size(); ++input) {
    for (Expr size : types_[input].shape) {
      require<UnsupportedError>(std::ranges::all_of(size.variables(), has_source),
                                "the size {} of input '{}' is not linear in one dynamic dimension",
                                size, names_[input]);
    }
  }
}

void Signature::check_count(size_t count) const {
  require<InputError>(count == types_.size(), "got {} tensors, but the engine takes {}: {}", count,
                      types_.size(), fmt::join(names_, ", "));
}

Bindings Signature::bind(std::span<const Argument> arguments) const {
  check_count(arguments.size());
  Bindings sizes;
  for (size_t input = 0; input < types_.size(); ++input) {
    const Argument& given = arguments[input];
    const Type& type = types_[input];
    if (given.dtype != type.dtype) {
      fail<InputError>(
          "input '{0}' has dtype {1}, but the engine takes {2}. Convert it, or compile for {1}.",
          names_[input], long_name(given.dtype), long_name(type.dtype));
    }
    if (given.shape.size() != type.shape.size()) refuse_shape(input, given, {});
  }
  for (const auto& [symbol, input, axis, scale, shift] : sources_) {
    const int64_t size = (arguments[input].shape[axis] - shift) / scale;
    if (!symbol.range().contains(size)) refuse_shape(input, arguments[input], sizes);
    sizes[symbol.name()] = size;
  }
  for (size_t input = 0; input < types_.size(); ++input) {
    const auto fits = [&](int64_t given, Expr size) { return given == size.evaluate(sizes); };
    if (!std::ranges::equal(arguments[input].shape, types_[input].shape, fits)) {
      refuse_shape(input, arguments[input], sizes);
    }
  }
  return sizes;
}

void Signature::check_overlaps(std::span<const Argument> tensors,
                               std::span<void* const> addresses) const {
  struct Span {
    uintptr_t begin, end;
    size_t tensor;
  };
  std::vector<Span> spans;
  spans.reserve(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    int64_t bytes = size_of(tensors[i].dtype);
    for (int64_t size : tensors[i].shape) bytes *= size;
    const auto begin = reinterpret_cast<uintptr_t>(addresses[i]);
    if (bytes > 0) spans.push_back({begin, begin + bytes, i});
  }
  std::ranges::sort(spans, {}, &Span::begin);

  const size_t inputs = types_.size();
  const auto is_output = [&](size_t i) { return i >= inputs || written_[i]; };
  const auto spell = [&](size_t i) {
    return i < inputs ? fmt::format("input '{}'", names_[i]) : fmt::format("output {}", i - inputs);
  };
  for (auto a = spans.begin(); a != spans.end(); ++a) {
    for (auto b = a + 1; b != spans.end() && b->begin < a->end; ++b) {
      if (!is_output(a->tensor) && !is_output(b->tensor)) continue;
      const auto [first, second] = std::minmax(a->tensor, b->tensor);
      fail<InputError>(
          "{} and {} share memory, and the engine writes to {}. Pass separate tensors.",
          spell(first), spell(second), spell(is_output(first) ? first : second));
    }
  }
}

void Signature::refuse_shape(size_t input, const Argument& given, const Bindings& sizes) const {
  const Shape& shape = types_[input].shape;
  std::string terms;
  for (const Source& source : sources_) {
    if (std::ranges::none_of(shape, [&](Expr size) { return size.depends_on(source.symbol); }))
      continue;
    const auto bound = sizes.find(source.symbol.name());
    terms += bound != sizes.end() && source.input != input
                 ? fmt::format(", where {} is {} as in '{}'", source.symbol, bound->second,
                               names_[source.input])
                 : fmt::format(", where {} is {}", source.symbol, describe(source.symbol.range()));
  }
  fail<InputError>(
      "input '{}' has shape {}, but the engine takes {}{}. Compile for that shape, or for a range "
      "that holds it with cupola.Input.",
      names_[input], given.shape, shape, terms);
}

}  // namespace cupola
