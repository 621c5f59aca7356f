# graft_layer(NAME LIBRARY...) makes the static library graft_NAME of every source file below the
# current folder.
function(graft_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  add_library(graft_${name} STATIC ${sources})
  target_include_directories(graft_${name}
    PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(graft_${name} PUBLIC ${ARGN})
  graft_join_by_folder(graft_${name} ${sources})
endfunction()

# graft_not_fuzzed(TARGET) is for code that computes and parses nothing. libFuzzer's hooks on each
# branch and comparison would only slow its tests.
function(graft_not_fuzzed target)
  if(GRAFT_FUZZ)
    target_compile_options(${target} PRIVATE -fno-sanitize=fuzzer-no-link)
  endif()
endfunction()

# graft_vector_code(TARGET SOURCE...) is for the sources that Highway compiles for each instruction set.
function(graft_vector_code target)
  set(options $<$<CONFIG:Release>:-O3>)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # Makes 128-bit vectors the portable path, where Highway would fall back to scalars.
    list(APPEND options -mssse3)
  endif()
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${options}")
  # The kernels keep vectors in arrays, which SVE's types do not allow. The others would add nothing.
  target_compile_definitions(${target} PRIVATE
    "HWY_DISABLED_TARGETS=(HWY_SSE4|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
endfunction()

# graft_join_by_folder(TARGET SOURCE...) compiles each folder's sources as one unit, in a third of
# the time. A source with options of its own stays apart, and so do the folders whose files repeat
# each other's private names on purpose.
function(graft_join_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${GRAFT_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    get_filename_component(folder ${source} DIRECTORY)
    file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${folder})
    if(NOT folder MATCHES "/(backend|families|jinja)(/|$)" OR folder MATCHES "/(cuda|self_test)$")
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()

# graft_embed_text(TARGET FILE...) makes each file a string literal, to be included as NAME.inc.
function(graft_embed_text target)
  foreach(path IN LISTS ARGN)
    get_filename_component(name ${path} NAME)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    file(CONFIGURE OUTPUT embedded/${name}.inc CONTENT "R\"page(@text@)page\"\n" @ONLY)
  endforeach()
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
endfunction()
