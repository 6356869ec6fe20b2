# The Python module. A wheel's install prefix is the package's own folder.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED HINTS ${python_path} PATH_SUFFIXES nanobind/cmake)

file(GLOB binding CONFIGURE_DEPENDS python/binding/*.cpp)
nanobind_add_module(_core NB_DOMAIN cupola NB_SUPPRESS_WARNINGS NOMINSIZE ${binding})
target_link_libraries(_core PRIVATE cupola_core)
if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION .)
endif()
