graft_layer(backend graft_tensor PkgConfig::hwy)

file(GLOB kernels CONFIGURE_DEPENDS cpu/kernels/*.cc)
graft_vector_code(graft_backend ${kernels})

if(GRAFT_HAS_CUDA)
  target_link_libraries(graft_backend PUBLIC graft_cuda_headers Boost::headers)
  file(GLOB kernels CONFIGURE_DEPENDS cuda/kernels/*.cu)
  graft_embed_kernels(graft_backend ${kernels})
  set(unused no_cuda.cc)
else()
  file(GLOB unused cuda/*.cc)
endif()
set_source_files_properties(${unused} PROPERTIES HEADER_FILE_ONLY ON)
