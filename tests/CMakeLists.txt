# unit/LAYER/*.cc make the program LAYER_test. tools/LAYER/NAME.cc and fuzz/LAYER/NAME.cc each make a
# program NAME. All link that layer, and through it the ones below.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

function(graft_programs folder layer)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/${layer}/*.cc)
  foreach(source IN LISTS sources)
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE graft_${layer} ${ARGN})
    target_include_directories(${name} PRIVATE unit)
    add_dependencies(${folder} ${name})
  endforeach()
endfunction()

add_custom_target(unit)
add_custom_target(tools)
add_custom_target(fuzz)
foreach(layer IN LISTS GRAFT_LAYERS)
  if(NOT TARGET graft_${layer})
    continue()
  endif()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS unit/${layer}/*.cc)
  if(sources)
    add_executable(${layer}_test ${sources})
    graft_join_by_folder(${layer}_test ${sources})
    target_include_directories(${layer}_test PRIVATE unit)
    target_link_libraries(${layer}_test PRIVATE graft_${layer} GTest::gmock_main rapidcheck)
    # Test bodies are slow to optimise and quick to run.
    target_compile_options(${layer}_test PRIVATE -O0)
    graft_not_fuzzed(${layer}_test)
    add_test(NAME ${layer} COMMAND ${layer}_test --gtest_brief=1)
    set_tests_properties(${layer} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1")
    add_dependencies(unit ${layer}_test)
  endif()
  graft_programs(tools ${layer})
  if(GRAFT_FUZZ)
    graft_programs(fuzz ${layer} -fsanitize=fuzzer)
  endif()
endforeach()

# The longest start first.
set_tests_properties(backend model PROPERTIES COST 1)

# The decoder's tests generate with the real cache.
target_link_libraries(model_test PRIVATE graft_generate)

# The reference tests start the program by its path.
if(CMAKE_CROSSCOMPILING_EMULATOR)
  list(JOIN CMAKE_CROSSCOMPILING_EMULATOR "' '" emulator)
  file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/emulated/graft
    CONTENT "#!/bin/sh\nexec '${emulator}' '$<TARGET_FILE:graft>' \"$@\"\n"
    FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
endif()

if(GRAFT_HAS_CUDA)
  add_subdirectory(emulation)
  target_compile_definitions(backend_test PRIVATE GRAFT_HAS_CUDA)
  function(graft_gpu_test name architecture filter)
    add_test(NAME backend_cuda_${name} COMMAND backend_test --gtest_brief=1 --gtest_filter=${filter}-*Int8*)
    set_tests_properties(backend_cuda_${name} PROPERTIES COST 2 FAIL_REGULAR_EXPRESSION " 0 tests" ENVIRONMENT
      "GRAFT_TEST_DEVICE=cuda;GRAFT_EMULATED_ARCHITECTURE=${architecture};GRAFT_EMULATED_MEMORY=128000000;LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/emulation")
  endfunction()
  graft_gpu_test(F32 90 BackendTest.*/F32)
  graft_gpu_test(BF16 90 BackendTest.*/BF16)
  # What Hopper has kernels of its own for.
  graft_gpu_test(ampere 80 BackendTest.*Attention*/BF16:BackendTest.MatmulOf*Lora/BF16:BackendTest.*Experts*/BF16)
else()
  # The CUDA backend is part of what must pass.
  add_test(NAME nvcc_was_found COMMAND ${CMAKE_COMMAND} -E false)
  set_tests_properties(nvcc_was_found PROPERTIES DISABLED $<NOT:$<BOOL:${GRAFT_CUDA}>>)
endif()

# With this folder of the build in LD_LIBRARY_PATH, any program of the project finds RDMA providers.
if(GRAFT_FABRIC AND libfabric_FOUND)
  add_library(mock_libfabric SHARED mock_libfabric.cc)
  set_target_properties(mock_libfabric PROPERTIES OUTPUT_NAME fabric SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/mock_libfabric)
  target_include_directories(mock_libfabric SYSTEM PRIVATE ${libfabric_INCLUDE_DIRS})
  target_compile_definitions(mock_libfabric
    PRIVATE REAL_LIBFABRIC="${libfabric_LIBDIR}/libfabric.so.1")
  target_link_libraries(mock_libfabric PRIVATE ${CMAKE_DL_LIBS})
  graft_not_fuzzed(mock_libfabric)
  add_dependencies(tools mock_libfabric)
endif()
