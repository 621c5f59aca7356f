#include "config/field.h"

#include <algorithm>
#include <array>

#include "base/strings.h"

namespace graft::config {
namespace {

std::vector<std::string> split_at(char separator, std::string_view text) {
  std::vector<std::string> parts(1);
  for (const char letter : text)
    letter == separator ? parts.emplace_back() : parts.back() += letter;
  return parts;
}

}  // namespace

void refuse_value(std::string_view text, std::string_view expected) {
  fail_input("expected {}, not '{:.100}'", expected, text);
}

void read_value(std::string_view text, bool& value) {
  // YAML's spellings, old and new.
  constexpr std::array kWords = {"true", "yes", "on", "1", "false", "no", "off", "0"};
  const auto* word = std::ranges::find(kWords, lower_case(text));
  if (word == kWords.end()) refuse_value(text, "true or false");
  value = word < kWords.begin() + 4;
}

void read_value(std::string_view text, std::string& value) {
  if (text.empty()) fail_input("the value is empty");
  value = text;
}

void read_value(std::string_view text, Path& value) {
  if (text.empty()) fail_input("the path is empty");
  value = text;
}

void read_value(std::string_view text, std::vector<std::string>& value) {
  value = split_at(',', text);
  for (std::string& item : value) {
    item.erase(item.find_last_not_of(' ') + 1).erase(0, item.find_first_not_of(' '));
    if (item.empty()) refuse_value(text, "items separated by commas");
  }
}

Field choice_by_index(std::string_view words, std::function<void(int)> set,
                      std::function<std::optional<int>()> get) {
  const std::vector<std::string> all = split_at('|', words);
  const std::string shown(words.substr(words.starts_with('|') ? 1 : 0));
  const auto read = [all, shown, set = std::move(set)](std::string_view text) {
    const auto word = std::ranges::find(all, text);
    if (text.empty() || word == all.end()) refuse_value(text, "one of " + shown);
    set(static_cast<int>(word - all.begin()));
  };
  const auto write = [all, get = std::move(get)] {
    const std::optional<int> index = get();
    return index && !all.at(*index).empty() ? Json(all[*index]) : Json();
  };
  return {"Literal[\"" + replace_all(shown, "|", "\", \"") + "\"]", read, write, shown};
}

Field inverted(bool& target) {
  const auto set = [&target](std::string_view text) {
    read_value(text, target);
    target = !target;
  };
  return {"bool", set, [&target] { return Json(!target); }};
}

Field names(std::vector<std::string>& target) {
  Field list = texts(target);
  list.set = [&target](std::string_view text) {
    std::vector<std::string> more;
    read_value(text, more);
    target.insert(target.end(), more.begin(), more.end());
  };
  return list;
}

Field texts(std::vector<std::string>& target) {
  Field list = field(target);
  list.set = [&target](std::string_view text) { read_value(text, target.emplace_back()); };
  list.is_repeatable = true;
  return list;
}

Field paths(std::string& first, std::vector<std::string>& more) {
  const auto set = [&](std::string_view text) {
    read_value(text, first.empty() ? first : more.emplace_back());
  };
  const auto get = [&] {
    Json all = more;
    all.insert(all.begin(), first);
    return more.empty() ? field(first).get() : all;
  };
  return {.type = "Data", .set = set, .get = get, .is_repeatable = true, .is_path_list = true};
}

}  // namespace graft::config
