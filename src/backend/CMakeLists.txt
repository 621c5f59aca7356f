graft_layer(backend graft_tensor PkgConfig::hwy)

file(GLOB kernels CONFIGURE_DEPENDS cpu/kernels/*.cc)
graft_vector_code(graft_backend ${kernels})
