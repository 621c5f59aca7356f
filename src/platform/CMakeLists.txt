graft_layer(platform fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(graft_platform PRIVATE PkgConfig::hwy)
