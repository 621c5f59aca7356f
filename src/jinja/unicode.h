#pragma once

#include <cstddef>
#include <string>
#include <string_view>

// Python's view of characters. All text is valid UTF-8.
namespace graft::jinja {

bool is_space(char32_t code);
bool is_printable(char32_t code);
bool is_alpha(char32_t code);
bool is_numeral(char32_t code);
bool is_decimal(char32_t code);
bool is_lower(char32_t code);
bool is_upper(char32_t code);
bool is_cased(char32_t code);

/// With the mappings that change length (ß to SS) or depend on context (the final sigma).
std::string to_upper(std::string_view text);
std::string to_lower(std::string_view text);
std::string capitalize(std::string_view text);
std::string to_title(std::string_view text);

std::size_t count_characters(std::string_view text);

/// The byte at which character `index` starts, or the text's size if it has too few.
std::size_t character_offset(std::string_view text, std::size_t index);

std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);
inline std::string_view strip(std::string_view text) { return strip_left(strip_right(text)); }

}  // namespace graft::jinja
