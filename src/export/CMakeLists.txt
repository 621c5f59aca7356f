graft_layer(export graft_lora graft_text graft_backend PkgConfig::utf8proc)
# These loops are written for the compiler to vectorise.
set_source_files_properties(rank_update.cc rounding_meter.cc
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
