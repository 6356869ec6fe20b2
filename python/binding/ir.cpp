// Sizes and graphs, which the front end builds.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "engine/evaluate.h"
#include "fuse/fuse.h"
#include "fuse/program.h"
#include "passes/fake_quantize.h"
#include "passes/fold_constants.h"
#include "passes/pad_to_bounds.h"
#include "passes/passes.h"
#include "tensor.h"

namespace cupola::python {
namespace {

using namespace nb::literals;

nb::object wrap(Expr size) { return size.is_constant() ? nb::int_(size.value()) : nb::cast(size); }

/// As python/cupola/base/formula.py spells it.
nb::object formula_of(Expr size) {
  using Kind = Expr::Kind;
  static const std::map<Kind, const char*> functions{
      {Kind::sum, "Add"},       {Kind::product, "Mul"}, {Kind::quotient, "FloorDiv"},
      {Kind::remainder, "Mod"}, {Kind::minimum, "Min"}, {Kind::maximum, "Max"}};
  if (size.is_constant()) return nb::int_(size.value());
  if (!functions.contains(size.kind())) return nb::str(size.name().c_str());
  nb::list formula;
  formula.append(functions.at(size.kind()));
  if (size.kind() == Kind::sum) {
    for (const auto& [coefficient, monomial] : size.terms()) {
      formula.append(coefficient == 1 || monomial == 1
                         ? formula_of(monomial * coefficient)
                         : nb::list(nb::make_tuple("Mul", coefficient, formula_of(monomial))));
    }
    if (formula.size() == 2) return formula[1];
  } else {
    for (Expr operand : size.operands()) formula.append(formula_of(operand));
  }
  return formula;
}

Attribute to_attribute(nb::handle value) {
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
  if (nb::isinstance<nb::int_>(value)) return nb::cast<int64_t>(nb::int_(value));
  return nb::cast<Shape>(value);
}

void bind_size(nb::module_& module) {
  nb::class_<Expr> size(module, "Size");
  size.def(nb::init_implicit<int64_t>())
      .def_static(
          "symbol",
          [](const std::string& name, int64_t min, std::optional<int64_t> max) {
            return wrap(Expr::symbol(name, {min, max.value_or(Range::kUnbounded)}));
          },
          "name"_a, "min"_a, "max"_a.none())
      .def_static("index", &Expr::index)
      .def_static("min", [](Expr a, Expr b) { return wrap(min(a, b)); })
      .def_static("max", [](Expr a, Expr b) { return wrap(max(a, b)); })
      .def_static("is_less", &is_less)
      .def_prop_ro("range", [](Expr a) { return std::pair(a.range().min, a.range().max); })
      .def("formula", &formula_of)
      .def("depends_on", &Expr::depends_on)
      .def("evaluate", &Expr::evaluate)
      .def("join_digits", [](Expr a) { return wrap(join_digits(a)); })
      .def(
          "__eq__", [](Expr a, Expr b) { return a == b; }, nb::is_operator())
      .def("__hash__", [](Expr a) { return nb::hash(nb::str(format_as(a).c_str())); })
      .def("__repr__", [](Expr a) { return format_as(a); });

  using Operator = Expr (*)(Expr, Expr);
  for (const auto& [name, function] : std::map<std::string, Operator>{{"add", operator+},
                                                                      {"sub", operator-},
                                                                      {"mul", operator*},
                                                                      {"floordiv", operator/},
                                                                      {"mod", operator%}}) {
    const Operator f = function;
    size.def(("__" + name + "__").c_str(), [f](Expr a, Expr b) { return wrap(f(a, b)); },
             nb::is_operator());
    size.def(("__r" + name + "__").c_str(), [f](Expr a, Expr b) { return wrap(f(b, a)); },
             nb::is_operator());
  }
}

void bind_graph(nb::module_& module) {
  const auto add = [](Draft& draft, std::string_view op, Values operands, const nb::dict& given,
                      std::string_view dtype, Shape shape) {
    Attributes attributes;
    for (const auto& [name, value] : given)
      attributes[nb::cast<std::string>(name)] = to_attribute(value);
    return draft.graph.add({parse_op(op),
                            std::move(operands),
                            std::move(attributes),
                            {parse_dtype(dtype), std::move(shape)},
                            draft.origin});
  };
  const auto shape = [](const Draft& draft, Value value) {
    nb::list sizes;
    for (Expr size : draft.graph.nodes.at(value).type.shape) sizes.append(wrap(size));
    return sizes;
  };
  using Name = std::optional<std::string>;
  const auto rounding = [](Rounding* self, Value value, int axis, const Name& dtype,
                           std::optional<Value> scale, std::optional<Value> smoothing,
                           const Name& weights, int64_t group, std::optional<Value> mean,
                           bool is_table) {
    const auto parse = [](const Name& name) {
      return name ? std::optional(parse_dtype(*name)) : std::nullopt;
    };
    new (self) Rounding{value,          axis,  parse(dtype), scale,   smoothing,
                        parse(weights), group, mean,         is_table};
  };
  nb::class_<Rounding>(module, "Rounding")
      .def("__init__", rounding, "value"_a, "axis"_a, "dtype"_a.none(), "scale"_a.none(),
           "smoothing"_a.none(), "weights"_a.none(), "group"_a, "mean"_a.none(), "is_table"_a);
  nb::class_<Draft>(module, "Graph")
      .def(nb::init())
      .def("add", add, "op"_a, "operands"_a = nb::tuple(), "attributes"_a = nb::dict(),
           "dtype"_a = "f32", "shape"_a = nb::tuple())
      .def(
          "set_origin",
          [](Draft& draft, const std::string& module, const std::string& source) {
            draft.origin = {module, source};
          },
          "module"_a, "source"_a)
      .def("dtype", [](const Draft& d,
                       Value value) { return format_as(d.graph.nodes.at(value).type.dtype); })
      .def("shape", shape)
      .def_prop_rw(
          "outputs", [](const Draft& d) { return d.graph.outputs; },
          [](Draft& d, const Values& values) { d.graph.outputs = values; })
      .def("padded", [](const Draft& draft,
                        const Bindings& sizes) { return Draft{pad_to_bounds(draft.graph, sizes)}; })
      .def("fake_quantized",
           [](const Draft& draft, const std::vector<Rounding>& roundings) {
             return Draft{fake_quantize(draft.graph, roundings)};
           })
      .def("__str__", [](const Draft& draft) { return format_as(draft.graph); });
}

/// Single stages of the compiler, for its tests.
void bind_stages(nb::module_& module) {
  module.def(
      "run_pass",
      [](std::string_view name, const Draft& draft, const nb::dict& weights,
         const std::optional<std::string>& precision) {
        const HostTensors tensors = borrow_tensors(weights);
        PassContext context{std::nullopt,
                            [&](const Graph& graph) { return holds(graph, tensors); }};
        if (precision) context.precision = parse_dtype(*precision);
        return Draft{run_pass(name, draft.graph, context)};
      },
      "name"_a, "graph"_a, "weights"_a = nb::dict(), "precision"_a = nb::none());
  module.def("fold_constants", [](const Draft& draft) {
    const Folded folded = fold_constants(draft.graph, {});
    return std::pair(Draft{folded.graph}, Draft{folded.recipe.graph});
  });
  module.def("fuse", [](const Draft& draft) {
    const Partition partition(draft.graph);
    std::vector<Draft> regions;
    regions.reserve(partition.size());
    for (int i = 0; i < partition.size(); ++i) regions.push_back({partition.site(i).region.graph});
    return regions;
  });
  module.def("scalar_program", [](const Draft& region) { return format_as(lower(region.graph)); });
}

}  // namespace

void bind_ir(nb::module_& module) {
  bind_size(module);
  bind_graph(module);
  bind_stages(module);
}

}  // namespace cupola::python
