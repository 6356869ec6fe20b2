#include "tensor.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>

#include "base/check.h"

namespace cupola::python {
namespace {

struct Encoding {
  DType dtype;
  uint8_t code, bits;
};

constexpr auto kEncodings = std::to_array<Encoding>({
    {DType::f16, kDLFloat, 16},
    {DType::f32, kDLFloat, 32},
    {DType::bf16, kDLBfloat, 16},
    {DType::i64, kDLInt, 64},
    {DType::boolean, kDLBool, 8},
    {DType::i32, kDLInt, 32},
    {DType::u8, kDLUInt, 8},
    {DType::i8, kDLInt, 8},
    {DType::i16, kDLInt, 16},
    {DType::f64, kDLFloat, 64},
    {DType::e4m3, kDLFloat8_e4m3fn, 8},
    {DType::e5m2, kDLFloat8_e5m2, 8},
});

template <class Imported>
std::optional<Array> import_as(nb::handle object) {
  const auto array = std::make_shared<Imported>();
  if (!nb::try_cast(object, *array, false) || !array->is_valid()) return std::nullopt;
  const auto [code, bits, lanes] = array->dtype();
  return Array{{.data = const_cast<void*>(array->data()),
                .device = {static_cast<DLDeviceType>(array->device_type()), array->device_id()},
                .ndim = static_cast<int>(array->ndim()),
                .dtype = {code, bits, lanes},
                .shape = const_cast<int64_t*>(array->shape_ptr()),
                .strides = const_cast<int64_t*>(array->stride_ptr())},
               array};
}

struct Torch {
  PyTypeObject* tensor = nullptr;
  const DLPackExchangeAPI* exchange = nullptr;
};

/// The table of our major version, which a later PyTorch may keep further down its chain.
const DLPackExchangeAPI* usable_exchange(const DLPackExchangeAPIHeader* newest) {
  const DLPackExchangeAPIHeader* header = newest;
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  require<UnsupportedError>(header != nullptr,
                            "this PyTorch shares tensors by DLPack {}, and Cupola reads DLPack {}. "
                            "Upgrade Cupola.",
                            newest->version.major, DLPACK_MAJOR_VERSION);
  const auto* exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
  require<UnsupportedError>(exchange->dltensor_from_py_object_no_sync != nullptr,
                            "this PyTorch does not lend views of its tensors through DLPack. "
                            "Install an official build of PyTorch 2.11 or later.");
  return exchange;
}

/// Guarded by the GIL: a function's static would hold its own lock across the import.
const Torch& torch() {
  static Torch found;
  if (!found.exchange) [[unlikely]] {
    const nb::handle type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
    const nb::object capsule = type.attr("__dlpack_c_exchange_api__");
    void* api = PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api");
    if (!api) throw nb::python_error();
    found = {reinterpret_cast<PyTypeObject*>(type.ptr()),
             usable_exchange(static_cast<const DLPackExchangeAPIHeader*>(api))};
  }
  return found;
}

}  // namespace

bool is_tensor(nb::handle object) { return PyObject_TypeCheck(object.ptr(), torch().tensor) != 0; }

DLTensor view_of(nb::handle tensor) {
  DLTensor view{};
  if (torch().exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) {
    throw nb::python_error();
  }
  return view;
}

std::optional<DType> dtype_of(const DLTensor& view) {
  for (const auto& [dtype, code, bits] : kEncodings) {
    if (view.dtype.code == code && view.dtype.bits == bits) return dtype;
  }
  return std::nullopt;
}

bool is_dense(const DLTensor& view) {
  const int alignment = view.device.device_type == kDLCUDA ? kAlignment : (view.dtype.bits + 7) / 8;
  if (reinterpret_cast<uintptr_t>(data_of(view)) % alignment != 0) return false;
  int64_t expected = 1;
  bool is_row_major = true;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    is_row_major &= view.shape[axis] == 1 || view.strides[axis] == expected;
    expected *= view.shape[axis];
  }
  return is_row_major || expected == 0;
}

std::string name_of(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: return "cpu";
    case kDLCUDA:
    case kDLCUDAManaged: return fmt::format("cuda:{}", device.device_id);
    default: return fmt::format("DLPack's device type {}", static_cast<int>(device.device_type));
  }
}

DLDevice parse_device(const std::string& name) {
  return name == "cpu" ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, std::stoi(name.substr(5))};
}

Stream current_stream(DLDevice device) {
  Stream stream = nullptr;
  if (device.device_type == kDLCUDA &&
      torch().exchange->current_work_stream(kDLCUDA, device.device_id, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

std::optional<Array> import_array(nb::handle object, bool for_writing) {
  return for_writing ? import_as<nb::ndarray<>>(object) : import_as<nb::ndarray<nb::ro>>(object);
}

nb::object export_array(const Memory& memory, DType dtype, const Ints& shape, DLDevice device) {
  const nb::capsule owner(new Memory(memory),
                          [](void* held) noexcept { delete static_cast<Memory*>(held); });
  const Encoding& encoding = *std::ranges::find(kEncodings, dtype, &Encoding::dtype);
  const std::vector<size_t> sizes(shape.begin(), shape.end());
  return nb::ndarray<nb::array_api>(memory.get(), sizes.size(), sizes.data(), owner, nullptr,
                                    {encoding.code, encoding.bits, 1}, device.device_type,
                                    device.device_id)
      .cast();
}

HostTensors borrow_tensors(const nb::dict& tensors) {
  const bool has_torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch") != nullptr;
  HostTensors borrowed;
  for (const auto& [key, tensor] : tensors) {
    const auto name = nb::cast<std::string>(key);
    const std::optional<Array> array =
        has_torch && is_tensor(tensor) ? Array{view_of(tensor)} : import_array(tensor, false);
    require(array.has_value(), "weight {} is not a tensor", name);
    const DLTensor& view = array->view;
    const std::optional<DType> dtype = dtype_of(view);
    if (!dtype) fail("weight {} has a dtype that the IR lacks", name);
    const Type type{*dtype, {shape_of(view).begin(), shape_of(view).end()}};
    const auto bytes = static_cast<size_t>(type.bytes().value());
    require(bytes == 0 || (view.device.device_type != kDLCUDA && view.data && is_dense(view)),
            "weight {} is not a dense tensor on the CPU", name);
    borrowed[name] = {type, {{static_cast<const char*>(data_of(view)), bytes}, array->owner}};
  }
  return borrowed;
}

}  // namespace cupola::python
