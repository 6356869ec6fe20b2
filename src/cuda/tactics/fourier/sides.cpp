#include "cuda/tactics/fourier/sides.h"

#include <algorithm>

#include "ir/fourier.h"

namespace cupola::cuda {
namespace {

using Kind = Instruction::Kind;

/// The position of one of a line's `numbers`, in a tensor that has the line along `axis`.
Expr position_in(const Shape& shape, int64_t axis, int64_t parts, Expr number) {
  const Shape axes = around_axis(shape, axis);
  const Expr inner = axes[2] / parts, line = Expr::index("line", axes[0] * inner);
  return flatten(Shape{line / inner, number / parts, line % inner, number % parts},
                 Shape{axes[0], axes[1], inner, parts});
}

/// For `roots` in the shape of the transform's operand or result. A point's numbers are lanes.
Part lower_numbers(const Emitter& emitter, const Values& roots, const Values& given, int64_t axis,
                   bool is_complex) {
  const Shape& shape = emitter.graph()[roots[0]].type.shape;
  const int64_t parts = is_complex ? 2 : 1;
  const Expr number = Expr::index("point", shape[axis] * parts);
  Part part = lower_part(emitter, roots, given, position_in(shape, axis, parts, number), number);
  part.program = with_lanes(part.program, &Program::row, is_multiple(extent(number), 2) ? 2 : 1);
  return part;
}

std::vector<int> loads_of(const Part& part, Value value) {
  std::vector<int> loads;
  for (int i = 0; i < std::ssize(part.program.code); ++i) {
    const Instruction& x = part.program.code[i];
    if (x.kind == Kind::load && part.subgraph.leaves[x.buffer] == value) loads.push_back(i);
  }
  return loads;
}

/// The values of the indices `at` for which `position` is in the complex number that is `number`-th
/// of `count`. None unless it goes through each once.
std::optional<ExprMap<Expr>> solve(Expr position, Shape at, Expr number, Expr count) {
  ExprMap<Expr> solution;
  Expr stride = 1;
  while (!at.empty()) {
    const auto next = std::ranges::find_if(
        at, [&](Expr index) { return stride_along(position, index) == stride * 2; });
    if (next == at.end()) return std::nullopt;
    solution.emplace(*next, number / stride % extent(*next));
    stride = stride * extent(*next);
    at.erase(next);
  }
  return stride == count ? std::optional(solution) : std::nullopt;
}

}  // namespace

Side Side::before(const Emitter& emitter, Value transform) {
  const Node& node = emitter.graph()[transform];
  const Fourier f(emitter.graph(), node);
  return {
      lower_numbers(emitter, node.operands, {}, f.axes[0], f.takes_complex()), node.type.dtype, {}};
}

std::optional<Side> Side::after(const Emitter& emitter, Value transform, const Values& roots) {
  const Graph& graph = emitter.graph();
  const auto& [dtype, result] = graph[transform].type;
  const Fourier f(graph, graph[transform]);
  const Shape& shape = graph[roots[0]].type.shape;
  const Graph rest = emitter.remainder(roots, {transform}).graph;
  if (std::ranges::any_of(rest.nodes, is_head) ||
      std::ranges::any_of(roots, [&](Value root) { return graph[root].type.shape != shape; })) {
    return std::nullopt;
  }

  if (shape == result) {
    Side side(lower_numbers(emitter, roots, {transform}, f.axes[0], f.gives_complex()), dtype,
              roots);
    const Program& program = side.part_.program;
    for (int i : loads_of(side.part_, transform)) {
      const Instruction& x = program.code[i];
      if (x.position != program.stores[0].position || !x.guards.empty()) return std::nullopt;
      side.supplied_[i] = "parts[lane]";
    }
    return side;
  }

  if (!f.gives_complex()) return std::nullopt;
  Shape at;
  for (Expr size : shape)
    at.push_back(size == 1 ? 0 : Expr::index(fmt::format("at{}", at.size()), size));
  const Expr point = Expr::index("point", result[f.axes[0]]);
  Side side(lower_part(emitter, roots, {transform}, flatten(at, shape), point), dtype, roots);
  Program& program = side.part_.program;
  std::erase(at, Expr(0));
  ExprMap<Expr> origin;
  for (Expr index : at) origin.emplace(index, 0);
  std::optional<Expr> real;  // The position of the real part.
  for (int i : loads_of(side.part_, transform)) {
    const Instruction& x = program.code[i];
    const Expr part = substitute(x.position, origin);
    if ((part != 0 && part != 1) || !x.guards.empty()) return std::nullopt;
    if (real && *real != x.position - part) return std::nullopt;
    real = x.position - part;
    side.supplied_[i] = fmt::format("parts[{}]", part);
  }
  const Shape numbers(result.begin(), result.end() - 1);
  const Expr number = position_in(numbers, f.axes[0], 1, point);
  const auto solution = real ? solve(*real, at, number, element_count(numbers)) : std::nullopt;
  if (!solution) return std::nullopt;
  program = with_lanes(substitute(program, *solution), &Program::row, 1);
  return side;
}

bool Side::is_across() const {
  const Program& program = part_.program;
  const Dependence by_point(program, program.row);
  const auto is_far = [&](Expr position) {
    const std::optional<Expr> stride = by_point.stride(position);
    return stride && stride->range().max > 4;
  };
  if (!roots_.empty()) return is_far(program.stores[0].position);
  return std::ranges::any_of(program.code, [&](const Instruction& x) {
    return x.kind == Kind::load && is_far(x.position);
  });
}

std::string Side::print(Instantiation& text, std::string_view name) const {
  const Program& program = part_.program;
  std::vector<int> results;
  for (const Store& store : program.stores) results.push_back(store.value);
  const std::vector<int> code =
      closure(program, results, [&](int i) { return supplied_.contains(i); });
  Writer& out = text.out();
  return text.functor(name, program, code, part_.subgraph, roots_, [&](Printer& printer) {
    const auto assign = [&](const std::string& to, const std::string& from) {
      printer.for_lanes(true, [&] { out.line("{} = {};", to, from); });
    };
    const auto body = [&] {
      for (const auto& [i, spelling] : supplied_)
        printer.declare(i), assign(printer.value(i), spelling);
      for (int i : code) printer.declare(i), printer.assign(i);
      for (int i = 0; i < std::ssize(roots_); ++i) printer.store(i);
      if (roots_.empty()) assign("parts[lane]", printer.value(results[0]));
    };
    out.block(fmt::format("CUPOLA_DEVICE void operator()(Index line, Index point, {}* parts) const",
                          dtype_),
              body);
  });
}

}  // namespace cupola::cuda
