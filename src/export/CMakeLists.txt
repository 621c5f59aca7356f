graft_layer(export graft_adapters graft_chat graft_backend PkgConfig::utf8proc)
# These loops see every weight, and are written for the compiler to unroll and vectorise.
set_source_files_properties(keeping_type.cc merge.cc unbiased_rounding.cc
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
