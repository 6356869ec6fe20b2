// Compiling, saving and loading.

#include "engine/engine.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/check.h"
#include "tensor.h"

namespace cupola::python {
namespace {

using namespace nb::literals;
using Text = std::optional<std::string>;
using Texts = std::vector<std::string>;

Engine compile(const Draft& draft, const nb::dict& weights, const Texts& state_keys,
               const Texts& input_names, const Bindings& usual, const Text& device,
               const Text& target, const Text& precision, int level, const nb::callable& progress) {
  verify(draft.graph);
  const Model model{draft.graph,
                    borrow_tensors(weights),
                    {state_keys.begin(), state_keys.end()},
                    input_names,
                    usual};
  CompileOptions options{device.value_or(target.value_or("cpu")), std::nullopt, level,
                         [&](std::string_view stage, int done, int total) {
                           const nb::gil_scoped_acquire gil;
                           if (PyErr_CheckSignals() != 0) throw nb::python_error();
                           progress(stage, done, total);
                         }};
  if (precision) options.precision = parse_dtype(*precision);
  const nb::gil_scoped_release no_gil;
  return Engine::compile(model, options);
}

}  // namespace

void bind_engine(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<Engine>(module, "Engine")
      .def_prop_ro("device",
                   [](const Engine& engine) {
                     return engine.executable() ? Text(engine.executable()->device().name())
                                                : Text();
                   })
      .def("describe", [](const Engine& engine) { return engine.describe().dump(); })
      .def("save", &Engine::save, "path"_a, "front"_a, WithoutGil());

  module.def("compile", compile, "graph"_a, "weights"_a, nb::kw_only(), "state_keys"_a,
             "input_names"_a, "usual"_a, "device"_a.none(), "target"_a.none(), "precision"_a.none(),
             "level"_a, "progress"_a);
  module.def("load", &Engine::load, "path"_a, "device"_a.none(), WithoutGil());
  module.def("kernels_compiled", kernels_compiled);
}

}  // namespace cupola::python
