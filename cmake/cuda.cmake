# The kernels are compiled to fat binaries and held as data. All else is ordinary C++ that loads the
# driver at run time, so the project needs nvcc and the toolkit's headers, but links none of it.
set(GRAFT_HAS_CUDA OFF)
if(GRAFT_CUDA)
  set(cache_folder $ENV{XDG_CACHE_HOME})
  if(NOT cache_folder)
    set(cache_folder $ENV{HOME}/.cache)
  endif()
  find_program(GRAFT_NVCC nvcc HINTS $ENV{CUDA_HOME}/bin 
    PATHS /usr/local/cuda/bin ${cache_folder}/graft/cuda/bin)
endif()
if(NOT GRAFT_CUDA OR NOT GRAFT_NVCC)
  return()
endif()

get_filename_component(GRAFT_TOOLKIT ${GRAFT_NVCC}/../.. ABSOLUTE)
file(GLOB target_folders ${GRAFT_TOOLKIT}/targets/*/include)
foreach(header cuda cublasLt nccl)
  find_path(GRAFT_${header}_FOLDER ${header}.h HINTS ${GRAFT_TOOLKIT}/include ${target_folders})
  if(NOT GRAFT_${header}_FOLDER)
    message(WARNING "${GRAFT_NVCC} comes without ${header}.h, so this build has no CUDA backend")
    return()
  endif()
  list(APPEND header_folders ${GRAFT_${header}_FOLDER})
endforeach()
file(STRINGS ${GRAFT_cuda_FOLDER}/cuda.h version REGEX "^#define CUDA_VERSION ")
string(REGEX MATCH "[0-9]+$" GRAFT_CUDA_VERSION "${version}")
math(EXPR GRAFT_CUDA_MAJOR "${GRAFT_CUDA_VERSION} / 1000")
if(GRAFT_CUDA_VERSION LESS 12030)
  message(WARNING "${GRAFT_NVCC} is older than CUDA 12.3, so this build has no CUDA backend")
  return()
endif()
set(GRAFT_HAS_CUDA ON)
# A chip also runs the code for an earlier one of its generation.
set(chips 80 90)
if(GRAFT_CUDA_VERSION GREATER_EQUAL 12080)
  list(APPEND chips 100 120)
endif()
set(GRAFT_CUDA_CHIPS "${chips}" CACHE STRING "The GPUs that get machine code, oldest first")
add_library(graft_cuda_headers INTERFACE)
target_include_directories(graft_cuda_headers SYSTEM INTERFACE ${header_folders})

# graft_embed_kernels(TARGET SOURCE...) gives TARGET the function kernel_images.
function(graft_embed_kernels target)
  set(flags -std=c++20 -O3 --expt-relaxed-constexpr --fmad=false -Xfatbin=-compress=false
    -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include -I${Boost_INCLUDE_DIRS})
  # The driver compiles the first's PTX for chips that have no code. The tests' emulation reads
  # that too, so it is not compressed.
  foreach(chip IN LISTS GRAFT_CUDA_CHIPS)
    # Code from sm_90's PTX on overlaps its launches.
    set(source ${chip})
    if(chip GREATER 90)
      set(source 90)
    endif()
    if(NOT portable)
      list(APPEND portable -gencode=arch=compute_${source},code=compute_${source})
    endif()
    list(APPEND portable -gencode=arch=compute_${source},code=sm_${chip})
  endforeach()
  set(hopper -gencode=arch=compute_90a,code=[sm_90a,compute_90a])
  if(GRAFT_WERROR)
    list(APPEND flags -Werror=all-warnings)
  endif()
  foreach(source IN LISTS ARGN)
    get_filename_component(name ${source} NAME_WE)
    set(kind portable)
    if(name MATCHES ^hopper_)
      set(kind hopper)
    endif()
    # Only the fallbacks for odd shapes may spill registers.
    set(spills)
    if(GRAFT_WERROR AND NOT name MATCHES _any$)
      set(spills -Xptxas=-warn-spills)
    endif()
    set(image ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
    add_custom_command(OUTPUT ${image}
      COMMAND ${PROJECT_SOURCE_DIR}/scripts/cached-nvcc ${cache_folder}/graft/kernels ${image} ${source}
        ${GRAFT_NVCC} ${flags} ${spills} ${${kind}}
      DEPENDS ${source} DEPFILE ${image}.d COMMENT "Building kernels ${name}.fatbin" VERBATIM)
    list(APPEND images ${image})
    string(APPEND data ".balign 16\ngraft_${name}_image: .incbin \"${image}\"\n")
    string(APPEND names "extern \"C\" const char graft_${name}_image[];\n")
    string(APPEND ${kind}_list "graft_${name}_image, ")
  endforeach()
  set(holder ${CMAKE_CURRENT_BINARY_DIR}/kernel_images.cc)
  file(CONFIGURE OUTPUT ${holder} CONTENT "#include <vector>
asm(R\"(.pushsection .rodata\n${data}.popsection)\");
${names}namespace graft::cuda {
std::vector<const void*> kernel_images(bool with_hoppers) {
  if (with_hoppers) return {${portable_list}${hopper_list}};
  return {${portable_list}};
}
}
")
  set_source_files_properties(${holder} PROPERTIES OBJECT_DEPENDS "${images}")
  target_sources(${target} PRIVATE ${holder})
endfunction()
