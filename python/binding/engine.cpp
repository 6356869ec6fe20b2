// Compiling, refitting, saving and loading.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/check.h"
#include "download.h"
#include "engine/bundle.h"
#include "engine/places.h"
#include "engine/rebuild.h"
#include "interruptible.h"
#include "passes/passes.h"
#include "tensor.h"

namespace cupola::python {
namespace {

using namespace nb::literals;
using Text = std::optional<std::string>;
using Texts = std::vector<std::string>;
using Shared = std::shared_ptr<CompiledModel>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

Adjust adjust_builds = nullptr;

/// What an engine's recipe has made of a state_dict.
struct NewWeights {
  HostTensors tensors;
};

Shared compile(const Draft& draft, const nb::dict& weights, const Texts& state_keys,
               const Texts& input_names, const Bindings& usual, const Text& device,
               const Text& target, const Text& precision, int level, const nb::callable& progress,
               const Texts& without, bool is_live, const nb::dict& code, bool shares_weights) {
  verify(draft.graph);
  Model model{draft.graph, {}, {state_keys.begin(), state_keys.end()}, input_names, usual, is_live};
  model.shares_weights = shares_weights;
  take_weights(weights, model);
  for (const auto& [name, binary] : code) {
    const auto bytes = nb::cast<nb::bytes>(binary);
    model.code[nb::cast<std::string>(name)] = Bytes::own({bytes.c_str(), bytes.size()});
  }
  CompileOptions options{
      device.value_or(target.value_or("cpu")), std::nullopt, level, {}, adjust_builds};
  options.without = {without.begin(), without.end()};
  if (precision) options.precision = parse_dtype(*precision);
  const auto result = std::make_shared<Shared>();
  run_interruptibly(
      [result, model = std::move(model), options](const Progress& report) mutable {
        options.progress = report;
        *result = CompiledModel::compile(model, options);
      },
      progress, weights.values());
  return std::move(*result);
}

template <class Source>
Bundle load(const Source& source, const Text& device) {
  const auto result = std::make_shared<Bundle>();
  run_interruptibly(
      [=](const Progress& report) { *result = Bundle::load(source, {device, report}); },
      nb::none());
  return std::move(*result);
}

nb::bytes to_bytes(const Bundle& bundle) {
  std::vector<Bytes> pieces;
  {
    const nb::gil_scoped_release no_gil;
    pieces = bundle.encode();
  }
  Py_ssize_t size = 0;
  for (const Bytes& piece : pieces) size += std::ssize(piece.view);
  auto bytes = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, size));
  if (!bytes.is_valid()) throw nb::python_error();
  char* next = PyBytes_AsString(bytes.ptr());
  for (const Bytes& piece : pieces) next = std::ranges::copy(piece.view, next).out;
  return bytes;
}

nb::dict copy_tensors(const Bundle& bundle) {
  Device& host = open_device("cpu");
  nb::dict copies;
  for (const auto& [name, tensor] : bundle.front.tensors) {
    const auto& [type, bytes] = tensor;
    const Memory memory = host.allocate(std::ssize(bytes.view));
    host.copy(memory.get(), bytes.view.data(), std::ssize(bytes.view));
    bytes.evict();
    copies[name.c_str()] = export_array(memory, type.dtype, evaluate(type.shape), {kDLCPU, 0});
  }
  return copies;
}

void bind_bundle(nb::module_& module) {
  const auto make = [](Bundle* self, std::vector<Shared> engines, std::string front,
                       const nb::dict& tensors, Texts in_pytorch) {
    new (self) Bundle{std::move(engines),
                      {std::move(front), borrow_tensors(tensors), std::move(in_pytorch)}};
  };
  nb::class_<Bundle>(module, "Bundle")
      .def("__init__", make, "engines"_a, "front"_a, "tensors"_a = nb::dict(),
           "in_pytorch"_a = nb::tuple(), nb::keep_alive<1, 4>())
      .def_ro("engines", &Bundle::engines)
      .def_ro("version", &Bundle::version)
      .def_prop_ro("front", [](const Bundle& bundle) { return bundle.front.json; })
      .def_prop_ro("tensors", copy_tensors)
      .def("save", &Bundle::save, "path"_a, WithoutGil())
      .def("to_bytes", to_bytes)
      .def_static(
          "load",
          [](const nb::bytes& bytes, const Text& device) {
            return load(Bytes::own({bytes.c_str(), bytes.size()}), device);
          },
          "source"_a, "device"_a.none())
      .def_static("load", load<std::filesystem::path>, "source"_a, "device"_a.none());
  module.def(
      "save_file",
      [](const std::filesystem::path& path, const nb::bytes& data) {
        const std::string_view whole(data.c_str(), data.size());
        const nb::gil_scoped_release no_gil;
        save_file(path, {&whole, 1});
      },
      "path"_a, "data"_a);
}

std::map<std::string, std::pair<std::string_view, Ints>> state_keys(const CompiledModel& engine) {
  std::map<std::string, std::pair<std::string_view, Ints>> keys;
  for (const auto& [key, type] : engine.state_types()) {
    keys[key] = {long_name(type.dtype), evaluate(type.shape)};
  }
  return keys;
}

NewWeights fold(const CompiledModel& engine, const nb::dict& weights) {
  const HostTensors state = borrow_tensors(weights);
  const nb::gil_scoped_release no_gil;
  return {engine.fold(state)};
}

Shared rebuilt(const Shared& engine, const nb::dict& weights) {
  const auto result = std::make_shared<Shared>();
  run_interruptibly([result, engine, state = borrow_tensors(weights)](
                        const Progress& report) { *result = rebuild(*engine, state, report); },
                    nb::none(), weights.values());
  return std::move(*result);
}

}  // namespace

void bind_engine(nb::module_& module, Adjust adjust) {
  adjust_builds = adjust;
  const nb::class_<NewWeights> opaque(module, "Folded");
  nb::class_<WeightPool>(module, "WeightPool").def(nb::init<>());
  nb::class_<CompiledModel>(module, "Engine")
      .def_prop_ro("device",
                   [](const CompiledModel& engine) {
                     return engine.executable() ? Text(engine.executable()->device().name())
                                                : Text();
                   })
      .def("describe",
           [](const CompiledModel& engine) { return engine.describe(engine.plan().usual).dump(); })
      .def_prop_ro("state_keys", state_keys, nb::for_getter(WithoutGil()))
      .def_prop_ro("live_weights",
                   [](const CompiledModel& engine) {
                     return engine.live() ? engine.live()->sources : Texts();
                   })
      .def(
          "as_live",
          [](const CompiledModel& engine, const std::string& device, const AxisOrders& orders) {
            return engine.as_live(open_device(device), orders);
          },
          "device"_a, "orders"_a, WithoutGil())
      .def_prop_ro(
          "size_binder", [](const CompiledModel& engine) { return engine.signature().binder(); },
          nb::rv_policy::move)
      .def("fold", fold, "weights"_a)
      .def("rebuilt", rebuilt, "weights"_a)
      .def_prop_ro("writes_inputs",
                   [](const CompiledModel& engine) { return !engine.plan().overwrites.empty(); })
      .def_prop_ro("is_captured",
                   [](const CompiledModel& engine) {
                     return engine.executable() && engine.executable()->is_captured();
                   })
      .def(
          "refit",
          [](CompiledModel& engine, const NewWeights& folded) { engine.refit(folded.tensors); },
          "folded"_a, WithoutGil())
      .def(
          "copy",
          [](const CompiledModel& engine, const NewWeights* folded, WeightPool* pool) {
            return engine.copy(folded ? folded->tensors : HostTensors(), pool);
          },
          "folded"_a.none() = nb::none(), "pool"_a.none() = nb::none(), WithoutGil());
  bind_bundle(module);

  module.def("compile", compile, "graph"_a, "weights"_a, nb::kw_only(), "state_keys"_a,
             "input_names"_a, "usual"_a, "device"_a.none(), "target"_a.none(), "precision"_a.none(),
             "level"_a, "progress"_a, "without"_a = nb::tuple(), "is_live"_a = false,
             "code"_a = nb::dict(), "shares_weights"_a = false);
  module.def("optional_rewrites", optional_rewrites);
  module.def("kernels_compiled", kernels_compiled);
}

}  // namespace cupola::python
