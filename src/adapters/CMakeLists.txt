graft_layer(adapters graft_weights graft_chat PkgConfig::pcre2 PkgConfig::hwy graft_backend)
graft_vector_code(graft_adapters factor_copy.cc)
