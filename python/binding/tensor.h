#pragma once

// PyTorch's tensors, seen through DLPack's C exchange API, so that nothing links libtorch.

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
bool is_row_major(const DLTensor& view);
std::string name_of(DLDevice device);

Stream current_stream(DLDevice device);

/// Views of a dict's dense CPU tensors, which must outlive them.
HostTensors borrow_tensors(const nb::dict& tensors);

}  // namespace cupola::python
