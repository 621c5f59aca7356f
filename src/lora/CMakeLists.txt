graft_layer(lora graft_checkpoint graft_usage PkgConfig::pcre2 PkgConfig::hwy graft_backend)
graft_vector_code(graft_lora factor_copy.cc)
