graft_layer(platform fmt::fmt Threads::Threads ${CMAKE_DL_LIBS})
