graft_layer(base graft_platform nlohmann_json::nlohmann_json PkgConfig::xxhash OpenSSL::Crypto)

# Some builds of xxHash pick AVX2 or AVX-512 as they run. The hashes are the same.
include(CheckCXXSymbolExists)
block()
  set(CMAKE_REQUIRED_LIBRARIES PkgConfig::xxhash)
  check_cxx_symbol_exists(XXH3_128bits_update_dispatch xxh_x86dispatch.h GRAFT_XXHASH_DISPATCH)
endblock()
if(GRAFT_XXHASH_DISPATCH)
  set_source_files_properties(hash.cc PROPERTIES COMPILE_DEFINITIONS GRAFT_XXHASH_DISPATCH)
endif()
