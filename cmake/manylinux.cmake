# Builds for glibc 2.28 with the compiler and libraries of `scripts/setup manylinux`.
set(manylinux $ENV{HOME}/.cache/graft/manylinux)
if(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(manylinux $ENV{XDG_CACHE_HOME}/graft/manylinux)
endif()
set(CMAKE_CXX_COMPILER ${manylinux}/bin/g++)
set(GRAFT_NVCC ${manylinux}/bin/nvcc CACHE FILEPATH "")
set(CMAKE_PREFIX_PATH ${manylinux})
set(CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local)
set(ENV{PKG_CONFIG_LIBDIR} ${manylinux}/lib/pkgconfig)

# Those systems have GCC 8's run-time libraries. Of libgcc only the unwinder stays shared, since
# an exception cannot pass from one copy of it to another.
set(CMAKE_CXX_STANDARD_LIBRARIES -lgcc)
# The program and its MPI module each get a libstdc++, but must count exceptions in flight together.
foreach(kind EXE MODULE)
  string(JOIN " " CMAKE_${kind}_LINKER_FLAGS_INIT -static-libstdc++
    "-Wl,--export-dynamic-symbol='__cxa_get_globals*'"
    "-Wl,--version-script='${CMAKE_CURRENT_LIST_DIR}/manylinux.map'")
endforeach()
