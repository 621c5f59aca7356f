cmake_minimum_required(VERSION 3.25)
project(graft VERSION 0.1.0 LANGUAGES CXX)

option(GRAFT_TESTS "Build the unit tests and the tools that the reference tests drive" OFF)
option(GRAFT_FUZZ "Build the libFuzzer targets (needs Clang)" OFF)
option(GRAFT_MPI "Train over many processes, if MPI is found" ON)
option(GRAFT_FABRIC "Move adapters between machines, if libfabric's headers are found" ON)
option(GRAFT_CUDA "Run on NVIDIA's GPUs, if nvcc is found" ON)
option(GRAFT_PYTHON "Build the Python module (needs nanobind)" OFF)
option(GRAFT_UNITY "Compile each folder as one unit; turn off for an editor's index" ON)
option(GRAFT_WERROR "Treat warnings as errors" OFF)
set(GRAFT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/layer.cmake)

# Lowest first: a layer includes only from those before it. scripts/check_layers.py holds that.
set(GRAFT_LAYERS
  platform base tensor backend comm ops formats tokenizer jinja grammar chat families weights adapters
  export model parallel runtime generate data eval fabric report train config api server cli)
foreach(layer IN LISTS GRAFT_LAYERS)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/src/${layer}/CMakeLists.txt)
    add_subdirectory(src/${layer})
  endif()
endforeach()

if(GRAFT_PYTHON)
  add_subdirectory(python)
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()

if(GRAFT_TESTS OR GRAFT_FUZZ)
  enable_testing()
  add_subdirectory(tests)
endif()
