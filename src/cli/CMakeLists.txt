graft_layer(cli graft_server CLI11::CLI11)
get_target_property(sources graft_cli SOURCES)
list(FILTER sources EXCLUDE REGEX "/main[.]cc$")
set_target_properties(graft_cli PROPERTIES SOURCES "${sources}")

add_executable(graft main.cc)
target_link_libraries(graft PRIVATE graft_cli)
target_compile_definitions(graft PRIVATE GRAFT_VERSION="${PROJECT_VERSION}")
set_target_properties(graft PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
