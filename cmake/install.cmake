# The program, libgraft with its headers and CMake package, and the Debian package of all that.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(graft_shared SHARED $<TARGET_OBJECTS:graft_api> $<TARGET_OBJECTS:graft_server>
  $<TARGET_OBJECTS:graft_parallel>)
target_link_libraries(graft_shared PRIVATE graft_server)
target_include_directories(graft_shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(graft_shared INTERFACE cxx_std_20)
target_link_options(graft_shared PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
# The headers' structs grow, so a program is built again for each minor version.
set_target_properties(graft_shared PROPERTIES OUTPUT_NAME graft EXPORT_NAME graft LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# CMake pads a path that it will rewrite with an empty entry, which the loader takes for the current folder.
set_target_properties(graft graft_shared PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/graft)
install(TARGETS graft)
install(TARGETS graft_shared EXPORT graft)
install(EXPORT graft NAMESPACE graft:: FILE graft-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(graft-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/graft-config-version.cmake DESTINATION ${package_folder})
install(DIRECTORY include/graft TYPE INCLUDE)
install(DIRECTORY docs TYPE DOC)
install(FILES README.md LICENSE TYPE DOC)
install(FILES cmake/graft.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
  RENAME graft)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Graft project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "fine-tunes open language models and serves the results")
set(CPACK_PACKAGE_DESCRIPTION "The graft program, and the C++ library with its headers.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ca-certificates, libfabric1, openmpi-bin")
include(CPack)
