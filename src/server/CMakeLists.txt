graft_layer(server graft_api Boost::headers)

# The page's files become string literals.
foreach(name index.html page.css page.js)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/page/${name})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  file(CONFIGURE OUTPUT embedded/${name}.inc CONTENT "R\"page(@text@)page\"\n" @ONLY)
endforeach()
target_include_directories(graft_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
