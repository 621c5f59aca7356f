#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace graft {

/// Whether it holds `*`, `?` or `[`.
bool is_file_pattern(std::string_view text);

/// What a shell would make of it, in name order. `**/` stands for any number of folders, and does
/// not follow links. Throws InputError for a folder that may not be read.
std::vector<std::string> expand_file_pattern(const std::string& pattern);

}  // namespace graft
