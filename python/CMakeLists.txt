# The package lands in the build's folder `python`, which can go on the PYTHONPATH.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
block()
  # nanobind's own sources are not held to our warnings.
  get_directory_property(options COMPILE_OPTIONS)
  set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
  nanobind_add_module(_native STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
  target_compile_options(_native PRIVATE ${options})
endblock()
graft_join_by_folder(_native ${sources})
# Under clang-tidy 16, Python.h does not find the atomic builtins by itself.
target_compile_definitions(_native PRIVATE _Py_USE_GCC_BUILTIN_ATOMICS=1)
target_link_libraries(_native PRIVATE graft_api)
target_include_directories(_native PRIVATE .)
target_compile_definitions(_native PRIVATE GRAFT_VERSION="${PROJECT_VERSION}")
# Another module in the process may have its own versions of our header-only libraries.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
# A RUNPATH would hide a conda Python's own OpenSSL, and two halves of different ones do not load.
target_link_options(_native PRIVATE LINKER:--disable-new-dtags)

set(package ${CMAKE_CURRENT_BINARY_DIR}/graft)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS graft/*.py graft/*.pyi graft/py.typed)
foreach(file IN LISTS files)
  get_filename_component(name ${file} NAME)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS _native DESTINATION graft)
  install(TARGETS graft DESTINATION graft/bin)
  if(TARGET graft_mpi)
    install(TARGETS graft_mpi DESTINATION graft/bin)
  endif()
endif()
