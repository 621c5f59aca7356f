# graft_layer(NAME LIBRARY...) makes the static library graft_NAME of every source file below the
# current folder.
function(graft_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  add_library(graft_${name} STATIC ${sources})
  target_include_directories(graft_${name}
    PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(graft_${name} PUBLIC ${ARGN})
endfunction()
