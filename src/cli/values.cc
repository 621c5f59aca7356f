#include "cli/values.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "platform/error.h"

namespace graft::cli {
namespace {

template <class Number>
void read_number(std::string_view text, Number& value, std::string_view expected) {
  const std::string_view digits = text.substr(text.starts_with('+') ? 1 : 0);
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error == std::errc::result_out_of_range) fail_input("{:.100} is out of range", text);
  if (error != std::errc() || stop != end || !std::isfinite(value)) refuse_value(text, expected);
}

}  // namespace

void refuse_value(std::string_view text, std::string_view expected) {
  fail_input("expected {}, not '{:.100}'", expected, text);
}

void read_value(std::string_view text, bool& value) {
  // YAML's spellings, old and new.
  constexpr std::array kTrue = {"true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON", "1"};
  constexpr std::array kFalse = {"false", "False", "FALSE", "no",  "No",
                                 "NO",    "off",   "Off",   "OFF", "0"};
  value = std::ranges::find(kTrue, text) != kTrue.end();
  if (!value && std::ranges::find(kFalse, text) == kFalse.end())
    refuse_value(text, "true or false");
}

void read_value(std::string_view text, int& value) { read_number(text, value, "a whole number"); }

void read_value(std::string_view text, std::int64_t& value) {
  read_number(text, value, "a whole number");
}

void read_value(std::string_view text, std::uint64_t& value) {
  read_number(text, value, "a whole number, 0 or more");
}

void read_value(std::string_view text, double& value) {
  read_number(text, value, "a number such as 0.5 or 2e-4");
}

void read_value(std::string_view text, std::string& value) {
  if (text.empty()) fail_input("the value is empty");
  value = text;
}

void read_value(std::string_view text, std::filesystem::path& value) {
  if (text.empty()) fail_input("the path is empty");
  value = text;
}

void read_value(std::string_view text, std::optional<std::string>& value) { value = text; }

void read_value(std::string_view text, std::vector<std::string>& value) {
  value.clear();
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(',', start), text.size());
    const std::string_view item = text.substr(start, end - start);
    const std::size_t first = item.find_first_not_of(' ');
    if (first == std::string_view::npos) refuse_value(text, "items separated by commas");
    value.emplace_back(item.substr(first, item.find_last_not_of(' ') + 1 - first));
    start = end + 1;
  }
}

}  // namespace graft::cli
