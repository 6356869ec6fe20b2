#pragma once

// Python's arrays, seen through DLPack. PyTorch's take its C exchange API, which is quick and links
// no libtorch.

#include <dlpack.h>

#include "base/type.h"
#include "binding.h"
#include "runtime/device.h"

namespace cupola::python {

bool is_tensor(nb::handle object);

/// Borrows the tensor's metadata, which is valid until it changes. Throws nb::python_error for a
/// tensor that has no strided memory.
DLTensor view_of(nb::handle tensor);

inline void* data_of(const DLTensor& view) {
  return static_cast<char*>(view.data) + view.byte_offset;
}
inline std::span<const int64_t> shape_of(const DLTensor& view) {
  return {view.shape, static_cast<size_t>(view.ndim)};
}
std::optional<DType> dtype_of(const DLTensor& view);
/// Whether kernels can use it where it lies: it is row-major, and aligned as its device needs.
bool is_dense(const DLTensor& view);
std::string name_of(DLDevice device);
DLDevice parse_device(const std::string& name);

Stream current_stream(DLDevice device);

/// An array of any library.
struct Array {
  DLTensor view;
  std::shared_ptr<const void> owner;
};

/// None if DLPack cannot share `object`, or cannot share it for writing.
std::optional<Array> import_array(nb::handle object, bool for_writing);
/// An object that any library's `from_dlpack` takes.
nb::object export_array(const Memory& memory, DType dtype, const Ints& shape, DLDevice device);

/// Views of a dict's dense CPU tensors or arrays, which must outlive them.
HostTensors borrow_tensors(const nb::dict& tensors);

}  // namespace cupola::python
