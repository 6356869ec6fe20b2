# The CPU back end's hot loops are compiled once for each instruction set, so that one wheel is
# quick on recent processors and runs on all. src/cpu/dispatch.cpp picks among them.

get_target_property(cpu_kernels cupola_core SOURCES)
list(FILTER cpu_kernels INCLUDE REGEX "/src/cpu/kernels/[^/]*$")
get_target_property(other_sources cupola_core SOURCES)
list(REMOVE_ITEM other_sources ${cpu_kernels})
set_target_properties(cupola_core PROPERTIES SOURCES "${other_sources}")

# Adds the variant `isa`, built with the flags that follow.
function(add_cpu_kernels isa)
  set(target cupola_cpu_${isa})
  add_library(${target} OBJECT ${cpu_kernels})
  target_include_directories(${target} PRIVATE include src)
  target_link_libraries(${target} PRIVATE cupola_headers)
  target_compile_definitions(${target} PRIVATE
    CUPOLA_ISA=${isa} Eigen=eigen_${isa} EIGEN_NO_DEBUG EIGEN_DONT_PARALLELIZE EIGEN_MPL2_ONLY)
  # Optimised in every build type, so that no inline function is left for the variants to share.
  # The two math flags let loops vectorise, and change no value.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -O2 -fopenmp-simd -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(cupola_core PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

add_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_kernels(avx2 -mavx2 -mfma)
endif()
