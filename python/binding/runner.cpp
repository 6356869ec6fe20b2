// The path of a call from Python. Every microsecond here is paid on each call.

#include <nanobind/stl/vector.h>

#include <mutex>
#include <unordered_map>

#include "base/check.h"
#include "engine/engine.h"
#include "results.h"
#include "runtime/context.h"

namespace cupola::python {
namespace {

using namespace nb::literals;

/// Memory from PyTorch's allocator, for the current stream.
Memory allocate_with(const nb::object& new_bytes, int64_t bytes) {
  const nb::gil_scoped_acquire gil;
  nb::object tensor = new_bytes(bytes);
  auto* data = static_cast<std::byte*>(data_of(view_of(tensor)));
  return {data, [owner = tensor.release()](std::byte*) {
            const nb::gil_scoped_acquire inner;
            owner.dec_ref();
          }};
}

class Runner {
 public:
  Runner(const Engine& engine, const std::vector<nb::object>& outputs, const nb::object& scratch)
      : engine_(engine),
        device_(view_of(scratch).device),
        new_bytes_(scratch.attr("new_empty")),
        is_neg_(nb::module_::import_("torch").attr("Tensor").attr("is_neg")),
        results_(engine.plan().outputs, outputs, device_) {
    require(engine.executable() && engine.executable()->device().name() == name_of(device_),
            "the runner does not fit its engine");
  }

  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  nb::tuple call(const nb::args& given) {
    engine_.signature().check_count(given.size());
    std::vector<Argument> arguments;
    std::vector<void*> addresses;
    std::vector<nb::object> copies;
    arguments.reserve(given.size());
    addresses.reserve(given.size() + engine_.plan().outputs.size());
    for (nb::handle tensor : given) {
      const auto [dtype, view] = inspect(tensor, arguments.size());
      arguments.push_back({dtype, shape_of(view)});
      addresses.push_back(is_usable(tensor, view) ? data_of(view) : nullptr);
    }
    const Bindings sizes = engine_.signature().bind(arguments);
    for (size_t i = 0; i < given.size(); ++i) {
      if (!addresses[i]) [[unlikely]]
        addresses[i] = data_of(view_of(copies.emplace_back(dense_copy(given[i]))));
    }

    nb::tuple results = results_.allocate(sizes, addresses);

    Slot& slot = slot_for(current_stream(device_));
    {
      const nb::gil_scoped_release no_gil;
      const std::scoped_lock lock(slot.mutex);
      slot.context.run(sizes, addresses);
    }
    return results;
  }

 private:
  struct Slot {
    Slot(const Runner& runner, Stream stream)
        : context(runner.engine_.executable(), stream,
                  [&runner](int64_t bytes) { return allocate_with(runner.new_bytes_, bytes); }) {}

    std::mutex mutex;
    Context context;
  };

  /// The GIL guards the table.
  Slot& slot_for(Stream stream) { return slots_.try_emplace(stream, *this, stream).first->second; }

  [[nodiscard]] std::pair<DType, DLTensor> inspect(nb::handle tensor, size_t input) const {
    const std::string& name = engine_.signature().name(input);
    if (!is_tensor(tensor)) {
      fail<InputError>("input '{}' is a {}, but the engine takes a torch.Tensor", name,
                       nb::inst_name(tensor).c_str());
    }
    const auto property = [&](const char* which) {
      const nb::object value = tensor.attr(which);
      return std::string(nb::str(nb::handle(value)).c_str());
    };
    DLTensor view{};
    try {
      view = view_of(tensor);
    } catch (const nb::python_error&) {
      fail<InputError>(
          "input '{}' is a {} tensor of {} on {}, but the engine takes a dense one on {}", name,
          property("layout"), property("dtype"), property("device"), name_of(device_));
    }
    const bool is_here =
        view.device.device_type == device_.device_type &&
        (device_.device_type != kDLCUDA || view.device.device_id == device_.device_id);
    if (!is_here) {
      fail<InputError>(
          "input '{0}' is on {1}, but the engine is on {2}. Move it with .to(\"{2}\").", name,
          property("device"), name_of(device_));
    }
    const std::optional<DType> dtype = dtype_of(view);
    if (!dtype) {
      fail<InputError>("input '{}' has dtype {}, but the engine takes {}", name, property("dtype"),
                       long_name(engine_.plan().inputs[input].dtype));
    }
    if (!view.data && std::ranges::find(shape_of(view), 0) == shape_of(view).end()) {
      fail<InputError>("input '{}' is a {} with no memory, but the engine needs real data", name,
                       nb::inst_name(tensor).c_str());
    }
    return {*dtype, view};
  }

  /// Whether kernels can read a tensor where it lies. DLPack does not show a pending negation.
  [[nodiscard]] bool is_usable(nb::handle tensor, const DLTensor& view) const {
    const int64_t alignment = device_.device_type == kDLCUDA ? kAlignment : view.dtype.bits / 8;
    return is_row_major(view) && reinterpret_cast<uintptr_t>(data_of(view)) % alignment == 0 &&
           is_neg_(tensor).is(Py_False);
  }

  static nb::object dense_copy(nb::handle tensor) {
    const nb::object plain = tensor.attr("detach")();
    return plain.attr("new_empty")(plain.attr("shape")).attr("copy_")(plain);
  }

  const Engine& engine_;
  DLDevice device_;
  nb::object new_bytes_, is_neg_;
  Results results_;
  std::unordered_map<Stream, Slot> slots_;
};

}  // namespace

void bind_runner(nb::module_& module) {
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<const Engine&, const std::vector<nb::object>&, const nb::object&>(), "engine"_a,
           "outputs"_a, "scratch"_a, nb::keep_alive<1, 2>())
      .def("__call__", &Runner::call);
}

}  // namespace cupola::python
