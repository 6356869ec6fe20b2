#include "tensor.h"

#include <nanobind/stl/string.h>

#include "base/check.h"

namespace cupola::python {
namespace {

struct Torch {
  PyTypeObject* tensor = nullptr;
  const DLPackExchangeAPI* exchange = nullptr;
};

/// Guarded by the GIL: a function's static would hold its own lock across the import.
const Torch& torch() {
  static Torch found;
  if (!found.exchange) [[unlikely]] {
    const nb::handle type = nb::object(nb::module_::import_("torch").attr("Tensor")).release();
    const nb::object capsule = type.attr("__dlpack_c_exchange_api__");
    void* api = PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api");
    if (!api) throw nb::python_error();
    found = {reinterpret_cast<PyTypeObject*>(type.ptr()),
             static_cast<const DLPackExchangeAPI*>(api)};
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
  const auto key = [](int code, int bits) constexpr { return code << 8 | bits; };
  switch (key(view.dtype.code, view.dtype.bits)) {
    case key(kDLBool, 8): return DType::boolean;
    case key(kDLUInt, 8): return DType::u8;
    case key(kDLInt, 8): return DType::i8;
    case key(kDLInt, 16): return DType::i16;
    case key(kDLInt, 32): return DType::i32;
    case key(kDLInt, 64): return DType::i64;
    case key(kDLFloat, 16): return DType::f16;
    case key(kDLBfloat, 16): return DType::bf16;
    case key(kDLFloat, 32): return DType::f32;
    case key(kDLFloat, 64): return DType::f64;
    default: return std::nullopt;
  }
}

bool is_row_major(const DLTensor& view) {
  int64_t expected = 1;
  for (int axis = view.ndim - 1; axis >= 0; --axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != expected) return false;
    expected *= view.shape[axis];
  }
  return true;
}

std::string name_of(DLDevice device) {
  return device.device_type == kDLCUDA ? fmt::format("cuda:{}", device.device_id) : "cpu";
}

Stream current_stream(DLDevice device) {
  Stream stream = nullptr;
  if (device.device_type == kDLCUDA &&
      torch().exchange->current_work_stream(kDLCUDA, device.device_id, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

HostTensors borrow_tensors(const nb::dict& tensors) {
  HostTensors borrowed;
  for (const auto& [key, tensor] : tensors) {
    const auto name = nb::cast<std::string>(key);
    require(is_tensor(tensor), "weight {} is not a tensor", name);
    const DLTensor view = view_of(tensor);
    const std::optional<DType> dtype = dtype_of(view);
    if (!dtype) fail("weight {} has a dtype that the IR lacks", name);
    const Type type{*dtype, {shape_of(view).begin(), shape_of(view).end()}};
    const auto bytes = static_cast<size_t>(type.bytes().value());
    require(bytes == 0 || (view.device.device_type != kDLCUDA && view.data && is_row_major(view)),
            "weight {} is not a dense tensor on the CPU", name);
    borrowed[name] = {type, {{static_cast<const char*>(data_of(view)), bytes}, nullptr}};
  }
  return borrowed;
}

}  // namespace cupola::python
