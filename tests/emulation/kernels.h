#pragma once

#include <cstddef>
#include <string_view>

/// A kernel as the host's compiler made it, with what nvcc's PTX says of it.
struct CUfunc_st {  // NOLINT(readability-identifier-naming)
  std::string_view name;
  std::size_t argument_bytes;
  /// Dies if the argument, or a table that it leads to, points to the host's memory.
  void (*check)(const std::byte* argument);
  void (*run)(const std::byte* argument);
  unsigned max_threads = 0;
  unsigned max_shared_bytes = 48 << 10;
  int static_shared_bytes = 0;
};

namespace graft::emulation {

/// The whole of a fat binary.
std::string_view image_at(const void* start);

/// Null unless the image has it. Dies if the two compilers disagree on its argument's size.
CUfunc_st* find_kernel(std::string_view image, std::string_view symbol);

}  // namespace graft::emulation
