#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// A flag's value from its text, the same for the command line and a config file. Each throws
// InputError unless the whole text is a value of the type.
namespace graft::cli {

void read_value(std::string_view text, bool& value);
void read_value(std::string_view text, int& value);
void read_value(std::string_view text, std::int64_t& value);
void read_value(std::string_view text, std::uint64_t& value);
/// Finite.
void read_value(std::string_view text, double& value);
/// Not empty, since that would pass for a flag that was not given.
void read_value(std::string_view text, std::string& value);
void read_value(std::string_view text, std::filesystem::path& value);
/// Any text.
void read_value(std::string_view text, std::optional<std::string>& value);
/// Separated by commas.
void read_value(std::string_view text, std::vector<std::string>& value);

template <class Value>
void read_value(std::string_view text, std::optional<Value>& value) {
  read_value(text, value.emplace());
}

[[noreturn]] void refuse_value(std::string_view text, std::string_view expected);

}  // namespace graft::cli
