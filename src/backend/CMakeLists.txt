graft_layer(backend graft_tensor PkgConfig::hwy)

file(GLOB kernels CONFIGURE_DEPENDS cpu/kernels/*.cc)
set(kernel_options $<$<CONFIG:Release>:-O3>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Makes 128-bit vectors the portable path, where Highway would fall back to scalars.
  list(APPEND kernel_options -mssse3)
endif()
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS "${kernel_options}")
# The kernels keep vectors in arrays, which SVE's types do not allow. The others would add nothing.
target_compile_definitions(graft_backend PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSE4|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
