file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_executable(graft ${sources})
graft_join_by_folder(graft ${sources})
target_link_libraries(graft PRIVATE graft_server CLI11::CLI11 yaml-cpp)
set_target_properties(graft PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_source_files_properties(main.cc
  PROPERTIES COMPILE_DEFINITIONS GRAFT_VERSION="${PROJECT_VERSION}")
install(TARGETS graft)
