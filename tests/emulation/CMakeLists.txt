# Stand-ins for NVIDIA's driver and libraries, which run the kernels' own sources on the CPU. With
# this folder of the build in LD_LIBRARY_PATH, any program of the project finds a GPU.
find_package(Boost 1.81 REQUIRED CONFIG COMPONENTS context)

function(graft_stand_in name version)
  add_library(emulated_${name} SHARED ${ARGN})
  set_target_properties(emulated_${name} PROPERTIES
    OUTPUT_NAME ${name} SOVERSION ${version} CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/emulation)
  target_include_directories(emulated_${name}
    PRIVATE .. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(emulated_${name} PRIVATE graft_cuda_headers)
  # Kernels take tensor maps by value, and no other compiler calls them.
  target_compile_options(emulated_${name} PRIVATE -Wno-psabi)
  graft_not_fuzzed(emulated_${name})
  add_dependencies(unit emulated_${name})
  add_dependencies(tools emulated_${name})
endfunction()

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backend/cuda/kernels/*.cu)
# Alignment is checked in every build, since a GPU faults where a CPU would not.
set(options -include emulation/builtins.h -fno-strict-aliasing -Wno-unknown-pragmas -Wno-pass-failed
  -fsanitize=alignment -fsanitize-undefined-trap-on-error)
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  list(REMOVE_ITEM options -Wno-pass-failed)
endif()
if(GRAFT_SANITIZE)
  list(FILTER options EXCLUDE REGEX "^-fsanitize")
endif()
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${options}")

graft_stand_in(cuda 1 blocks.cc device.cc driver.cc instructions.cc kernels.cc tma.cc wgmma.cc
  ${kernels})
target_link_libraries(emulated_cuda PRIVATE Boost::context Threads::Threads)
graft_stand_in(cublasLt ${GRAFT_CUDA_MAJOR} blas.cc)
# Sanitizers keep its loop from being vectorised.
target_compile_options(emulated_cublasLt
  PRIVATE -fopenmp-simd $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
graft_stand_in(nccl 2 nccl.cc)
target_link_libraries(emulated_cublasLt PRIVATE emulated_cuda)
target_link_libraries(emulated_nccl PRIVATE emulated_cuda)

add_executable(emulation_test pointers_test.cc)
target_link_libraries(emulation_test PRIVATE graft_backend GTest::gtest_main)
target_compile_options(emulation_test PRIVATE -O0)
graft_not_fuzzed(emulation_test)
add_dependencies(unit emulation_test)
add_test(NAME emulation COMMAND emulation_test --gtest_brief=1)
set_tests_properties(emulation PROPERTIES
  ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/emulation)
