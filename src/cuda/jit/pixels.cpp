#include "cuda/jit/pixels.h"

#include <algorithm>
#include <bit>

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

constexpr std::array<std::string_view, 5> kNames{"image", "z", "y", "x", "channel"};

/// An index for each axis that is longer than 1.
Shape coordinates_in(const Shape& sizes) {
  Shape coordinates;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    coordinates.push_back(sizes[axis] == 1 ? 0
                                           : Expr::index(std::string(kNames[axis]), sizes[axis]));
  }
  return coordinates;
}

Shape channels_first(Shape five) {
  std::rotate(five.begin() + kZ, five.begin() + kChannel, five.end());
  return five;
}

/// Has the lanes of a program on the coordinates in `sizes` go along one of them.
Program in_runs(Program program, const Shape& sizes, Axis axis, int width) {
  program.row = Expr::index(std::string(kNames[axis]), sizes[axis]);
  return with_lanes(program, &Program::row, width);
}

/// The statement that gives such a program its indices, from the Pixel `at`.
std::string print_coordinates(Axis axis, int width) {
  std::vector<std::string> each;
  for (size_t i = 0; i < kNames.size(); ++i) {
    const int shift = i == axis ? std::countr_zero<unsigned>(width) : 0;
    each.push_back(fmt::format("{0} = at.{0} >> {1}", kNames[i], shift));
  }
  return fmt::format("const Index {};", fmt::join(each, ", "));
}

std::vector<int> stored_values(const Program& program) {
  std::vector<int> values;
  for (const Store& store : program.stores) values.push_back(store.value);
  return values;
}

/// The anchor's own sizes, and those of each slice that may crop it.
std::vector<Shape> possible_sizes(const Graph& graph, Value anchor) {
  const Shape& whole = graph[anchor].type.shape;
  std::vector<Shape> found{with_five_axes(whole)};
  for (Value value = anchor; value < graph.size(); ++value) {
    const Shape& shape = graph[value].type.shape;
    if (graph[value].op == Op::slice && shape.size() == whole.size() && shape[0] == whole[0] &&
        shape.back() == whole.back()) {
      found.push_back(with_five_axes(shape));
    }
  }
  return found;
}

}  // namespace

Shape with_five_axes(Shape shape) {
  shape.insert(shape.begin() + 1, kNames.size() - shape.size(), 1);
  return shape;
}

std::string print_sizes(Instantiation& text, const Shape& sizes) {
  std::vector<std::string> each;
  for (Expr size : sizes) each.push_back(text.size(size));
  return fmt::format("{{{}}}", fmt::join(each, ", "));
}

PixelAccess PixelAccess::reading(const Emitter& emitter, Value image) {
  const Type& type = emitter.graph()[image].type;
  const Shape sizes = with_five_axes(type.shape), at = coordinates_in(sizes);
  PixelAccess access(lower_part(emitter, {image}, {}, flatten(at, sizes), 0), sizes);
  access.sum_ = compute_type(type.dtype);
  access.element_bytes_ = static_cast<int>(size_of(type.dtype));
  for (Instruction& x : access.part_.program.code) {
    if (x.kind != Kind::load && x.kind != Kind::bind) continue;
    x.guards.push_back(Expr::index("is_inside", 2) - 1);
    // A value for each channel, such as a scale, says nothing of the layout.
    if (x.kind != Kind::load || x.position == at[kChannel]) continue;
    access.is_channels_last_ |=
        sizes[kChannel] != 1 && stride_along(x.position, at[kChannel]) == Expr(1);
    access.element_bytes_ = std::min(access.element_bytes_, static_cast<int>(size_of(x.dtype)));
  }
  return access;
}

std::optional<PixelAccess> PixelAccess::writing(const Emitter& emitter, const Values& outputs,
                                                Value anchor) {
  if (outputs.empty()) return std::nullopt;
  const Graph& graph = emitter.graph();
  const Type& type = graph[outputs[0]].type;
  if (std::ranges::any_of(emitter.remainder(outputs, {anchor}).graph.nodes, is_head) ||
      std::ranges::any_of(outputs, [&](Value v) { return graph[v].type.shape != type.shape; })) {
    return std::nullopt;
  }

  // A guess at the layout is right if each pixel of the outputs then reads the same of the anchor.
  const Shape whole = with_five_axes(graph[anchor].type.shape);
  for (const Shape& sizes : possible_sizes(graph, anchor)) {
    if (element_count(sizes) != type.elements()) continue;
    const Shape at = coordinates_in(sizes);
    const Expr last = flatten(at, sizes);
    for (Expr position : {last, flatten(channels_first(at), channels_first(sizes))}) {
      PixelAccess access(lower_part(emitter, outputs, {anchor}, position, 0), sizes);
      const auto& [subgraph, program] = access.part_;
      const auto reads_anchor = [&](const Instruction& x) {
        return x.kind == Kind::load && access.part_.subgraph.leaves[x.buffer] == anchor;
      };
      const auto sums = std::ranges::find_if(program.code, reads_anchor);
      if (std::ranges::count_if(program.code, reads_anchor) != 1 || !sums->guards.empty() ||
          join_digits(sums->position) != flatten(at, whole)) {
        continue;
      }
      access.outputs_ = outputs;
      access.sums_ = static_cast<int>(sums - program.code.begin());
      access.sum_ = compute_type(graph[anchor].type.dtype);
      access.is_channels_last_ = position == last && sizes[kChannel] != 1;
      access.is_viewed_ = position != last || sizes != whole;
      access.element_bytes_ = static_cast<int>(size_of(type.dtype));
      return access;
    }
  }
  return std::nullopt;
}

int PixelAccess::widest(Axis axis, int64_t count) const {
  if (is_channels_last_ != (axis == kChannel)) return 1;
  int width = std::min(8, static_cast<int>(kAlignment) / element_bytes_);
  while (count % width != 0 || !is_multiple(sizes_[axis], width)) width /= 2;
  return width;
}

std::vector<int> PixelAccess::code() const {
  return closure(part_.program, stored_values(part_.program), [&](int i) { return i == sums_; });
}

std::string PixelAccess::print(Instantiation& text, std::string_view name, Axis axis,
                               int width) const {
  const bool reads = outputs_.empty();
  const auto members = [&](Printer& printer) {
    Writer& out = text.out();
    out.line("static constexpr int kWidth = {};", width);
    out.line("static constexpr bool kAlongChannels = {};", axis == kChannel);
    const std::string coordinates = print_coordinates(axis, width);
    reads ? print_read(printer, out, coordinates) : print_write(printer, out, coordinates);
  };
  return text.functor(name, in_runs(part_.program, sizes_, axis, width), code(), part_.subgraph,
                      outputs_, members);
}

void PixelAccess::print_read(Printer& printer, Writer& out, const std::string& coordinates) const {
  const Program& program = part_.program;
  out.line("static constexpr bool kOnlyLoads = {};", std::ranges::all_of(code(), [&](int i) {
             return program.code[i].kind == Kind::load || program.code[i].op == Op::cast;
           }));
  const auto body = [&] {
    out.line("{}", coordinates);
    for (int i : code()) printer.declare(i), printer.assign(i);
    printer.for_lanes(
        true, [&] { out.line("values[lane] = {};", printer.value(program.stores[0].value)); });
  };
  out.block(fmt::format(
                "CUPOLA_DEVICE void read(const Pixel<Index>& at, bool is_inside, {}* values) const",
                sum_),
            body);
}

void PixelAccess::print_write(Printer& printer, Writer& out, const std::string& coordinates) const {
  const Program& program = part_.program;
  std::vector<int> early, late;
  for (int i : code()) {
    const bool needs_sums =
        std::ranges::binary_search(closure(program, {i}, [](int) { return false; }), sums_);
    (needs_sums ? late : early).push_back(i);
  }
  // The program takes the sums for stored values, and so for rounded. Only a bias may come first.
  const bool rounds = std::ranges::any_of(late, [&](int i) {
    return program.code[i].op != Op::add && std::ranges::count(program.code[i].operands, sums_) > 0;
  });

  for (int i : early) printer.declare(i);
  out.block("CUPOLA_DEVICE void load(const Pixel<Index>& at)", [&] {
    out.line("{}", coordinates);
    for (int i : early) printer.assign(i);
  });
  const auto store = [&] {
    out.line("{}", coordinates);
    printer.declare(sums_);
    printer.for_lanes(true, [&] {
      out.line("{} = op::cast<{}>(sums[lane]);", printer.value(sums_),
               rounds ? program.code[sums_].dtype : sum_);
    });
    for (int i : late) printer.declare(i), printer.assign(i);
    for (int i = 0; i < std::ssize(outputs_); ++i) printer.store(i);
  };
  out.block(
      fmt::format("CUPOLA_DEVICE void store(const Pixel<Index>& at, const {}* sums) const", sum_),
      store);
}

std::string print_taps(Instantiation& text, std::string_view name, Value positions, Value weights,
                       int width) {
  const Type& type = text.emitter().graph()[weights].type;
  Shape sizes = type.shape;  // Its taps take the place of the channels.
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  sizes = with_five_axes(sizes);
  const Expr position = flatten(channels_first(coordinates_in(sizes)), channels_first(sizes));
  const Part part = lower_part(text.emitter(), {positions, weights}, {}, position, 0);
  const Program program = in_runs(part.program, sizes, kX, width);
  const std::vector<int> values = stored_values(program);
  const std::vector<int> code = closure(program, values, [](int) { return false; });

  Writer& out = text.out();
  return text.functor(name, program, code, part.subgraph, {}, [&](Printer& printer) {
    out.line("using Tap = resample::Tap<Index, {}>;", type.dtype);
    const auto body = [&] {
      out.line("at.channel = tap;");
      out.line("{}", print_coordinates(kX, width));
      for (int i : code) printer.declare(i), printer.assign(i);
      printer.for_lanes(true, [&] {
        out.line("taps[lane] = Tap::within(size, {}, {});", printer.value(values[0]),
                 printer.value(values[1]));
      });
    };
    out.block("CUPOLA_DEVICE void look_up(Pixel<Index> at, Index tap, Index size, Tap* taps) const",
              body);
  });
}

}  // namespace cupola::cuda
