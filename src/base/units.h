#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace graft {

/// "950 MB", "2.8 GB": decimal units.
std::string format_bytes(std::uint64_t bytes);
/// For a need, so that a limit of the amount shown is enough.
std::string format_bytes_rounded_up(std::uint64_t bytes);

/// "42 s", "3 min 5 s", "2 h 10 min".
std::string format_duration(double seconds);

/// Reads "8GB", "1.5 GiB", "512M" or a count of bytes. K, M, G and T are decimal unless an `i`
/// follows. Throws InputError.
std::uint64_t parse_bytes(std::string_view text);

}  // namespace graft
