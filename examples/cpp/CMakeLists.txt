cmake_minimum_required(VERSION 3.18)
project(time_engine LANGUAGES CXX)

find_package(cupola REQUIRED)
add_executable(time_engine time_engine.cpp)
target_link_libraries(time_engine PRIVATE cupola::cupola)

# Cupola needs no CUDA toolkit. This program does, for streams and memory of its own on a GPU.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(time_engine PRIVATE WITH_CUDA)
  target_link_libraries(time_engine PRIVATE CUDA::cudart_static)
endif()
