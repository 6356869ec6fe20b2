// The path of a call from Python. Every microsecond here is paid on each call.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <mutex>
#include <unordered_map>

#include "base/check.h"
#include "engine/engine.h"
#include "engine/places.h"
#include "engine/profile.h"
#include "results.h"
#include "runtime/executor.h"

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
  Runner(const CompiledModel& engine, const std::vector<nb::object>& outputs,
         const nb::object& scratch, const std::vector<nb::object>& live)
      : engine_(engine),
        device_(view_of(scratch).device),
        home_(open_device(name_of(device_))),
        new_bytes_(scratch.attr("new_empty")),
        is_neg_(nb::module_::import_("torch").attr("Tensor").attr("is_neg")),
        mark_written_(nb::module_::import_("torch").attr("_C").attr("_increment_version")),
        results_(engine.plan(), outputs, device_) {
    require(engine.executable() && engine.executable()->device().name() == name_of(device_),
            "the runner does not fit its engine");
    require(engine.live() || live.empty(), "the engine has no live weights");
    for (const nb::object& tensor : live) live_.push_back(live_address(tensor));
  }

  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  nb::tuple call(const nb::args& given) {
    try {
      return run(given);
    } catch (const nb::python_error& error) {
      nb::module_::import_("cupola.errors").attr("raise_if_out_of_memory")(error.value());
      throw;
    }
  }

  /// A call within a capture, for a graph that will be replayed on `stream` alone.
  nb::tuple capture(uintptr_t stream, const nb::args& given) {
    Inputs inputs = take(given);
    nb::tuple results = results_.allocate(inputs.sizes, inputs.addresses);
    slot_for(std::bit_cast<Stream>(stream))
        .executor.capture(inputs.sizes, inputs.addresses, current_stream(device_));
    return results;
  }

  /// What a call begins with, for a replay of such a graph.
  void check_faults() {
    Slot& slot = slot_for(current_stream(device_));
    // Whoever holds the lock is making a call, and so has just checked.
    if (const std::unique_lock lock(slot.mutex, std::try_to_lock); lock)
      slot.executor.check_faults();
  }

  /// Describes the engine at the sizes of some inputs, with a "profile". It may write to them.
  std::string profile(const nb::args& given) {
    Inputs inputs = take(given);
    const nb::tuple results = results_.allocate(inputs.sizes, inputs.addresses);
    const Stream stream = current_stream(device_);
    const std::span<std::byte* const> lent = slot_for(stream).executor.lent();
    const nb::gil_scoped_release no_gil;
    const Executable& executable = *engine_.executable();
    executable.device().wait(stream);
    Json description = engine_.describe(inputs.sizes);
    description["profile"] = cupola::profile(executable, inputs.sizes, inputs.addresses, lent);
    return description.dump();
  }

 private:
  struct Slot {
    Slot(const Runner& runner, Stream stream)
        : executor(
              runner.engine_.executable(), stream,
              [&runner](int64_t bytes) { return allocate_with(runner.new_bytes_, bytes); },
              runner.live_weights()) {}

    std::mutex mutex;
    Executor executor;
  };

  struct Streams {
    std::unordered_map<Stream, Slot> slots;  ///< The GIL guards the table.
    std::mutex turn;  ///< If the engine writes to its inputs, this guards all slots, and `last`.
    std::optional<Stream> last;
  };

  /// Dense stand-ins for inputs, by position.
  using Copies = std::map<size_t, nb::object>;

  /// A call's inputs, checked, and where kernels can read them.
  struct Inputs {
    Bindings sizes;
    std::vector<void*> addresses;
    Copies copies;
  };

  /// The next live weight's. The runner does not keep the tensor alive.
  [[nodiscard]] void* live_address(nb::handle tensor) const {
    const DLTensor view = view_of(tensor);
    const Type& type = engine_.live()->recipe->plan().inputs.at(live_.size());
    require(name_of(view.device) == name_of(device_) && dtype_of(view) == type.dtype &&
                std::ranges::equal(shape_of(view), evaluate(type.shape)) && is_usable(tensor, view),
            "the live weight '{}' is not a dense {}", engine_.live()->sources[live_.size()], type);
    return data_of(view);
  }

  [[nodiscard]] std::unique_ptr<LiveWeights> live_weights() const {
    if (!engine_.live()) return nullptr;
    return std::make_unique<LiveWeights>(*engine_.executable(), *engine_.live(), live_);
  }

  Inputs take(const nb::args& given) const {
    home_.check_usable();
    engine_.signature().check_count(given.size());
    std::vector<Argument> arguments;
    std::vector<void*> addresses;
    arguments.reserve(given.size());
    addresses.reserve(given.size() + engine_.plan().outputs.size());
    for (nb::handle tensor : given) {
      const auto [dtype, view] = inspect(tensor, arguments.size());
      arguments.push_back({dtype, shape_of(view)});
      addresses.push_back(is_usable(tensor, view) ? data_of(view) : nullptr);
    }
    Bindings sizes = engine_.signature().bind(arguments);
    if (!engine_.plan().overwrites.empty()) check_writable(given, arguments, addresses);
    Copies copies;
    for (size_t i = 0; i < given.size(); ++i) {
      if (!addresses[i]) [[unlikely]]
        addresses[i] = data_of(view_of(copies[i] = dense_copy(given[i])));
    }
    return {std::move(sizes), std::move(addresses), std::move(copies)};
  }

  nb::tuple run(const nb::args& given) {
    auto [sizes, addresses, copies] = take(given);
    const bool writes_inputs = !engine_.plan().overwrites.empty();
    nb::tuple results = results_.allocate(sizes, addresses);

    const Stream stream = current_stream(device_);
    Streams& streams = streams_.get();
    Slot& slot = slot_for(stream);
    {
      const nb::gil_scoped_release no_gil;
      const std::scoped_lock lock(writes_inputs ? streams.turn : slot.mutex);
      if (writes_inputs) follow_last_call(streams.last, stream);
      slot.executor.run(sizes, addresses);
    }
    if (writes_inputs) finish_writing(given, copies);
    return results;
  }

  /// An input with no address is to be copied. Its first element then stands for it, as views may
  /// interleave without overlapping.
  void check_writable(const nb::args& given, std::vector<Argument> arguments,
                      std::vector<void*> addresses) const {
    for (size_t i = 0; i < given.size(); ++i) {
      if (addresses[i]) continue;
      const DLTensor view = view_of(given[i]);
      if (std::ranges::count(shape_of(view), 0) > 0) continue;
      for (int axis = 0; axis < view.ndim && engine_.signature().is_written(i); ++axis) {
        require<InputError>(view.shape[axis] == 1 || view.strides[axis] != 0,
                            "the engine writes to input '{}', whose elements share memory. Pass "
                            "a clone of it.",
                            engine_.signature().name(i));
      }
      arguments[i].shape = {};
      addresses[i] = data_of(view);
    }
    engine_.signature().check_overlaps(arguments, addresses);
  }

  /// Each call reads what the one before wrote, on whichever stream that ran. The order of a
  /// captured call is for the owner of the graph to keep.
  void follow_last_call(std::optional<Stream>& last, Stream stream) {
    if (last == stream || home_.is_capturing(stream)) return;
    if (last) home_.order(*last, stream);
    last = stream;
  }

  void finish_writing(const nb::args& given, const Copies& copies) const {
    nb::list in_place;
    for (const auto& [output, input] : engine_.plan().overwrites) {
      if (const auto copy = copies.find(input); copy != copies.end()) {
        given[input].attr("detach")().attr("copy_")(copy->second);
      } else {
        in_place.append(given[input]);
      }
    }
    mark_written_(in_place);
  }

  Slot& slot_for(Stream stream) {
    return streams_.get().slots.try_emplace(stream, *this, stream).first->second;
  }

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
    return is_dense(view) && is_neg_(tensor).is(Py_False);
  }

  static nb::object dense_copy(nb::handle tensor) {
    const nb::object plain = tensor.attr("detach")();
    return plain.attr("new_empty")(plain.attr("shape")).attr("copy_")(plain);
  }

  const CompiledModel& engine_;
  DLDevice device_;
  Device& home_;
  nb::object new_bytes_, is_neg_, mark_written_;
  Results results_;
  std::vector<void*> live_;
  PerProcess<Streams> streams_;
};

}  // namespace

void bind_runner(nb::module_& module) {
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<const CompiledModel&, const std::vector<nb::object>&, const nb::object&,
                    const std::vector<nb::object>&>(),
           "engine"_a, "outputs"_a, "scratch"_a, "live"_a = nb::tuple(), nb::keep_alive<1, 2>())
      .def("__call__", &Runner::call)
      .def("capture", &Runner::capture)
      .def("check_faults", &Runner::check_faults)
      .def("profile", &Runner::profile);
}

}  // namespace cupola::python
