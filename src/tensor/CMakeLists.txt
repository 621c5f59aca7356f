graft_layer(tensor graft_base)
set_source_files_properties(dtype.cc PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
