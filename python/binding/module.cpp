#include <cupola/error.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "binding.h"
#include "cuda/driver/toolkit.h"
#include "cuda/jit/nvrtc_worker.h"

namespace {

namespace nb = nanobind;

void raise(const char* name, const cupola::Error& error) {
  // A message may quote a path or a damaged file, which need not be UTF-8.
  const nb::object message = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
  PyErr_SetObject(nb::module_::import_("cupola.errors").attr(name).ptr(), message.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const cupola::InputError& error) {
    raise("InputError", error);
  } catch (const cupola::UnsupportedError& error) {
    raise("UnsupportedError", error);
  } catch (const cupola::EngineFileError& error) {
    raise("EngineFileError", error);
  } catch (const cupola::DeviceError& error) {
    raise("DeviceError", error);
  } catch (const cupola::Error& error) {
    raise("Error", error);
  }
}

std::vector<std::filesystem::path> folders_of(const char* package) {
  std::vector<std::filesystem::path> folders;
  const nb::object spec = nb::module_::import_("importlib.util").attr("find_spec")(package);
  if (spec.is_none()) return folders;
  for (nb::handle folder : spec.attr("submodule_search_locations")) {
    folders.push_back(nb::cast<std::filesystem::path>(folder));
  }
  return folders;
}

/// The major release of CUDA that PyTorch is built for, or 0. It does not import PyTorch.
int pytorch_cuda() try {
  for (const std::filesystem::path& folder : folders_of("torch")) {
    if (!exists(folder / "version.py")) continue;
    const nb::object run = nb::module_::import_("runpy").attr("run_path");
    const nb::object cuda = run(nb::str(nb::cast(folder / "version.py"))).attr("get")("cuda");
    if (!cuda.is_none()) return std::stoi(nb::cast<std::string>(cuda));
  }
  return 0;
} catch (const nb::python_error&) {
  return 0;  // A program that does without PyTorch may have barred it, or put a stub in its place.
}

/// For `cupola doctor`, which must look where the core does. Each throws DeviceError.
void bind_toolkit(nb::module_& module) {
  using namespace cupola::cuda;
  const auto path_of = [](Component component) -> std::filesystem::path {
    return open_component(component).path();
  };
  module.def("check_driver", check_driver);
  module.def("nvrtc_path", [] { return std::filesystem::path(nvrtc_installation().path); });
  module.def("cublaslt_path", [=] { return path_of(Component::cublaslt); });
  module.def("cudnn_path", [=] { return path_of(Component::cudnn); });
  module.def("cufft_path", [=] { return path_of(Component::cufft); });
}

}  // namespace

void cupola::python::bind_all(nb::module_& module, Adjust adjust) {
  nb::set_leak_warnings(false);  // Models routinely outlive the interpreter's last collection.
  nb::register_exception_translator(translate);
  cuda::wheels() = {folders_of("nvidia"), pytorch_cuda()};
  cuda::worker_folder() = std::filesystem::absolute(folders_of("cupola").at(0)) / "lib";
  provide_lulls();
  module.attr("__version__") = CUPOLA_VERSION;
  bind_toolkit(module);
  bind_ir(module);
  bind_calls(module);
  bind_engine(module, adjust);
  bind_runner(module);
  bind_array_runner(module);
  bind_watch(module);
}
