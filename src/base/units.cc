#include "base/units.h"

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>

#include "platform/error.h"

namespace graft {

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"kB", "MB", "GB", "TB", "PB", "EB"};
  double value = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; value >= 999.5; ++unit) value /= 1000;
  return fmt::format("{:.{}f} {}", value, value < 99.95 ? 1 : 0, kUnits.at(unit));
}

std::string format_bytes_rounded_up(std::uint64_t bytes) {
  std::uint64_t unit = 1;
  while (bytes / unit >= 1000) unit *= 1000;
  const std::uint64_t last_digit = unit > 1 && bytes / unit < 100 ? unit / 10 : unit;
  return format_bytes(bytes + (last_digit - bytes % last_digit) % last_digit);
}

std::string format_duration(double seconds) {
  const long whole = std::lround(seconds);
  if (whole < 60) return fmt::format("{} s", whole);
  if (whole < 3600) return fmt::format("{} min {} s", whole / 60, whole % 60);
  return fmt::format("{} h {} min", whole / 3600, whole % 3600 / 60);
}

std::uint64_t parse_bytes(std::string_view text) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  std::string unit;
  for (const char letter : text.substr(rest - text.data())) {
    if (letter != ' ') unit += static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  if (unit.ends_with('b')) unit.pop_back();
  const bool binary = unit.size() == 2 && unit[1] == 'i';
  if (binary) unit.pop_back();
  const std::size_t power = unit.size() == 1 ? std::string_view("kmgt").find(unit[0]) + 1 : 0;
  const double bytes = number * std::pow(binary ? 1024.0 : 1000.0, power);
  const bool in_range = bytes >= 1 && bytes < 1e18;
  if (error != std::errc() || (!unit.empty() && power == 0) || !in_range) {
    fail_input("'{}' is not a size; write it like 8GB, 1.5GiB or 512MB", text);
  }
  return static_cast<std::uint64_t>(bytes);
}

}  // namespace graft
