// Under torch.compile, parameters arrive as arguments, and must be checked on every call.

#include "tensor.h"

namespace cupola::python {
namespace {

using namespace nb::literals;

/// Tells whether tensors are the same objects as before, at the same addresses, and unwritten.
class Watch {
 public:
  explicit Watch(const nb::sequence& tensors)
      : version_(nb::steal(PyUnicode_InternFromString("_version"))) {
    for (nb::handle tensor : tensors) {
      const bool counts_writes = !nb::cast<bool>(tensor.attr("is_inference")());
      marks_.push_back({nb::weakref(tensor), data_of(view_of(tensor)),
                        counts_writes ? std::optional(version_of(tensor)) : std::nullopt});
    }
  }

  [[nodiscard]] bool matches(const nb::sequence& tensors) const {
    if (nb::len(tensors) != marks_.size()) return false;
    auto mark = marks_.begin();
    for (nb::handle tensor : tensors) {
      const auto& [identity, address, version] = *mark++;
      if (!identity().is(tensor) || data_of(view_of(tensor)) != address) return false;
      if (version && version_of(tensor) != *version) return false;
    }
    return true;
  }

 private:
  struct Mark {
    nb::weakref identity;
    void* address;
    std::optional<int64_t> version;
  };

  [[nodiscard]] int64_t version_of(nb::handle tensor) const {
    return nb::cast<int64_t>(nb::getattr(tensor, version_));
  }

  nb::object version_;
  std::vector<Mark> marks_;
};

}  // namespace

void bind_watch(nb::module_& module) {
  nb::class_<Watch>(module, "Watch")
      .def(nb::init<const nb::sequence&>(), "tensors"_a)
      .def("matches", &Watch::matches, "tensors"_a);
}

}  // namespace cupola::python
