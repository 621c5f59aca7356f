#include "jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/utf8.h"

namespace graft::jinja {
namespace {

struct CodeRange {
  char32_t first;
  char32_t last;
};

// Unicode's Other_Lowercase and Other_Uppercase properties, which utf8proc lacks.
constexpr CodeRange kOtherLower[] = {
    {0xAA, 0xAA},       {0xBA, 0xBA},       {0x2B0, 0x2B8},     {0x2C0, 0x2C1},
    {0x2E0, 0x2E4},     {0x345, 0x345},     {0x37A, 0x37A},     {0x10FC, 0x10FC},
    {0x1D2C, 0x1D6A},   {0x1D78, 0x1D78},   {0x1D9B, 0x1DBF},   {0x2071, 0x2071},
    {0x207F, 0x207F},   {0x2090, 0x209C},   {0x2170, 0x217F},   {0x24D0, 0x24E9},
    {0x2C7C, 0x2C7D},   {0xA69C, 0xA69D},   {0xA770, 0xA770},   {0xA7F2, 0xA7F4},
    {0xA7F8, 0xA7F9},   {0xAB5C, 0xAB5F},   {0xAB69, 0xAB69},   {0x10780, 0x10780},
    {0x10783, 0x10785}, {0x10787, 0x107B0}, {0x107B2, 0x107BA}, {0x1E030, 0x1E06D}};
constexpr CodeRange kOtherUpper[] = {
    {0x2160, 0x216F}, {0x24B6, 0x24CF}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}};

bool is_in(std::span<const CodeRange> ranges, char32_t code) {
  return std::any_of(ranges.begin(), ranges.end(),
                     [&](CodeRange range) { return code >= range.first && code <= range.last; });
}

utf8proc_category_t category(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

char32_t map_with(utf8proc_int32_t (*mapping)(utf8proc_int32_t), char32_t code) {
  return static_cast<char32_t>(mapping(static_cast<utf8proc_int32_t>(code)));
}

// A small letter's capital is several characters exactly where its case folding is.
std::u32string long_folding(char32_t code) {
  if (code < 0x80 || category(code) == UTF8PROC_CATEGORY_LU) return {};
  std::array<utf8proc_int32_t, 4> folded{};
  const auto size = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), folded.data(),
                                            folded.size(), UTF8PROC_CASEFOLD, nullptr);
  return size > 1 ? std::u32string(folded.begin(), folded.begin() + size) : std::u32string();
}

void append_upper(char32_t code, std::string& out) {
  const std::u32string folded = long_folding(code);
  if (folded.empty()) utf8::append(map_with(utf8proc_toupper, code), out);
  for (const char32_t part : folded) utf8::append(map_with(utf8proc_toupper, part), out);
}

void append_title(char32_t code, std::string& out) {
  constexpr char32_t kIota = 0x3B9;
  constexpr char32_t kIotaSubscript = 0x345;
  const char32_t simple = map_with(utf8proc_totitle, code);
  const std::u32string folded = long_folding(code);
  if (folded.empty() || category(simple) == UTF8PROC_CATEGORY_LT) return utf8::append(simple, out);
  bool raised = false;
  for (const char32_t part : folded) {
    const char32_t small = part == kIota ? kIotaSubscript : part;
    utf8::append(raised ? small : map_with(utf8proc_toupper, part), out);
    raised = raised || is_cased(part);
  }
}

bool is_case_ignorable(char32_t code) {
  constexpr std::u32string_view kInWords =
      U"'.:\u00B7\u0387\u055F\u05F4\u2018\u2019\u2024\u2027\uFE13\uFE52\uFE55\uFF07\uFF0E\uFF1A";
  const utf8proc_category_t kind = category(code);
  return kind == UTF8PROC_CATEGORY_MN || kind == UTF8PROC_CATEGORY_ME ||
         kind == UTF8PROC_CATEGORY_CF || kind == UTF8PROC_CATEGORY_LM ||
         kind == UTF8PROC_CATEGORY_SK || kInWords.find(code) != std::u32string_view::npos;
}

bool ends_word(std::string_view before, std::string_view after) {
  while (!after.empty()) {
    const auto [code, size] = utf8::character_at(after, 0);
    if (!is_case_ignorable(code)) {
      if (is_cased(code)) return false;
      break;
    }
    after.remove_prefix(size);
  }
  while (!before.empty()) {
    const auto [code, size] = utf8::character_before(before, before.size());
    if (!is_case_ignorable(code)) return is_cased(code);
    before.remove_suffix(size);
  }
  return false;
}

void append_lower(std::string_view text, std::size_t at, std::string& out) {
  const auto [code, size] = utf8::character_at(text, at);
  if (code == U'İ') {
    out += "i\u0307";
  } else if (code == U'Σ' && ends_word(text.substr(0, at), text.substr(at + size))) {
    out += "ς";
  } else {
    utf8::append(map_with(utf8proc_tolower, code), out);
  }
}

// Lowers every character but those for which `starts_word(the one before)` holds, and the first.
std::string title_words(std::string_view text, bool (*starts_word)(char32_t previous)) {
  std::string out;
  bool starts = true;
  for (std::size_t at = 0; at < text.size();) {
    const auto [code, size] = utf8::character_at(text, at);
    starts ? append_title(code, out) : append_lower(text, at, out);
    starts = starts_word(code);
    at += size;
  }
  return out;
}

bool has_eight_ascii(std::string_view text, std::size_t at) {
  std::uint64_t word = 0;
  if (text.size() - at < sizeof word) return false;
  std::memcpy(&word, text.data() + at, sizeof word);
  return (word & 0x8080808080808080) == 0;
}

}  // namespace

bool is_space(char32_t code) {
  if (code < 0x80) return (code >= 0x09 && code <= 0x0D) || (code >= 0x1C && code <= 0x20);
  return code == 0x85 ||
         (category(code) >= UTF8PROC_CATEGORY_ZS && category(code) <= UTF8PROC_CATEGORY_ZP);
}

bool is_printable(char32_t code) {
  if (code < 0x80) return code >= 0x20 && code < 0x7F;
  return category(code) >= UTF8PROC_CATEGORY_LU && category(code) <= UTF8PROC_CATEGORY_SO;
}

bool is_alpha(char32_t code) {
  return category(code) >= UTF8PROC_CATEGORY_LU && category(code) <= UTF8PROC_CATEGORY_LO;
}

bool is_numeral(char32_t code) {
  return category(code) >= UTF8PROC_CATEGORY_ND && category(code) <= UTF8PROC_CATEGORY_NO;
}

bool is_decimal(char32_t code) { return category(code) == UTF8PROC_CATEGORY_ND; }

bool is_lower(char32_t code) {
  return category(code) == UTF8PROC_CATEGORY_LL || (code >= 0x80 && is_in(kOtherLower, code));
}

bool is_upper(char32_t code) {
  return category(code) == UTF8PROC_CATEGORY_LU || is_in(kOtherUpper, code);
}

bool is_cased(char32_t code) {
  return is_lower(code) || is_upper(code) || category(code) == UTF8PROC_CATEGORY_LT;
}

std::string to_upper(std::string_view text) {
  std::string out;
  for (std::size_t at = 0; at < text.size(); at += utf8::character_at(text, at).size) {
    append_upper(utf8::character_at(text, at).code, out);
  }
  return out;
}

std::string to_lower(std::string_view text) {
  std::string out;
  for (std::size_t at = 0; at < text.size(); at += utf8::character_at(text, at).size) {
    append_lower(text, at, out);
  }
  return out;
}

std::string capitalize(std::string_view text) {
  return title_words(text, [](char32_t /*previous*/) { return false; });
}

std::string to_title(std::string_view text) {
  return title_words(text, [](char32_t previous) { return !is_cased(previous); });
}

std::size_t count_characters(std::string_view text) {
  std::size_t count = 0;
  for (std::size_t at = 0; at < text.size();) {
    const bool eight = has_eight_ascii(text, at);
    at += eight ? 8 : utf8::character_at(text, at).size;
    count += eight ? 8 : 1;
  }
  return count;
}

std::size_t character_offset(std::string_view text, std::size_t index) {
  std::size_t at = 0;
  while (index > 0 && at < text.size()) {
    const bool eight = index >= 8 && has_eight_ascii(text, at);
    at += eight ? 8 : utf8::character_at(text, at).size;
    index -= eight ? 8 : 1;
  }
  return at;
}

std::string_view strip_left(std::string_view text) {
  while (!text.empty()) {
    const auto [code, size] = utf8::character_at(text, 0);
    if (!is_space(code)) break;
    text.remove_prefix(size);
  }
  return text;
}

std::string_view strip_right(std::string_view text) {
  while (!text.empty()) {
    const auto [code, size] = utf8::character_before(text, text.size());
    if (!is_space(code)) break;
    text.remove_suffix(size);
  }
  return text;
}

}  // namespace graft::jinja
