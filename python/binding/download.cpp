#include "download.h"

#include <nanobind/stl/string.h>
#include <unistd.h>

#include "base/cache.h"
#include "base/check.h"
#include "base/parallel.h"
#include "engine/places.h"
#include "tensor.h"

namespace cupola::python {
namespace {

struct Download {
  Device& device;
  const void* from;
  HostTensor& to;
};

/// Mapping fresh pages takes longer than the copy, and unlike it can be done on all cores.
void run(const Download& download) {
  const int64_t bytes = download.to.type.bytes().value(), page = getpagesize();
  const Memory memory = open_device("cpu").allocate(bytes);
  for (int64_t offset = 0; offset < bytes; offset += page) memory.get()[offset] = {};
  download.device.copy(memory.get(), download.from, bytes);
  download.to.bytes = {{reinterpret_cast<const char*>(memory.get()), static_cast<size_t>(bytes)},
                       memory};
}

}  // namespace

void take_weights(const nb::dict& tensors, Model& model) {
  const nb::dict on_host;
  std::vector<Download> downloads;
  int64_t bytes = 0;
  for (const auto& [key, tensor] : tensors) {
    if (!nb::getattr(tensor, "is_cuda", nb::none()).is(Py_True)) {
      on_host[key] = tensor;
      continue;
    }
    const auto name = nb::cast<std::string>(key);
    const DLTensor view = view_of(tensor);
    const std::optional<DType> dtype = dtype_of(view);
    if (!dtype || !is_dense(view)) fail("weight {} is not a dense tensor of an IR dtype", name);
    Device& device = open_device(name_of(view.device));
    const Stream stream = current_stream(view.device);
    HostTensor& copy = model.weights[name];
    copy.type = {*dtype, {shape_of(view).begin(), shape_of(view).end()}};
    model.owned.insert(name);
    bytes += copy.type.bytes().value();
    downloads.push_back({device, data_of(view), copy});
    const nb::gil_scoped_release no_gil;
    device.wait(stream);
  }
  model.weights.merge(borrow_tensors(on_host));
  const nb::gil_scoped_release no_gil;
  const bool spills = are_too_large_for_memory(bytes);
  parallel_for(std::ssize(downloads), [&](int64_t i) {
    run(downloads[i]);
    if (spills) downloads[i].to.bytes = spill(downloads[i].to.bytes);
  });
}

}  // namespace cupola::python
