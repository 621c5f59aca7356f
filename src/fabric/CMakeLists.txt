graft_layer(fabric graft_adapters graft_chat)

if(GRAFT_FABRIC)
  pkg_check_modules(libfabric libfabric>=1.11)
endif()
if(GRAFT_FABRIC AND libfabric_FOUND)
  # The library itself is loaded on first use.
  target_include_directories(graft_fabric SYSTEM PRIVATE ${libfabric_INCLUDE_DIRS})
  target_link_libraries(graft_fabric PRIVATE ${CMAKE_DL_LIBS})
  set(unused no_libfabric.cc)
else()
  set(unused libfabric.cc)
endif()
set_source_files_properties(${unused} PROPERTIES HEADER_FILE_ONLY ON)
