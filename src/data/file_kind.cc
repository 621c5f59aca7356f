#include "data/file_kind.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <initializer_list>

#include "base/strings.h"
#include "platform/file.h"

namespace graft {
namespace {

bool is_listed_name(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

constexpr std::string_view kWordSeparators = "/-._ 0123456789";

constexpr auto kSplitWords = std::to_array<std::array<std::string_view, 2>>({
    {"train", "train"},
    {"training", "train"},
    {"validation", "validation"},
    {"valid", "validation"},
    {"val", "validation"},
    {"dev", "validation"},
    {"test", "test"},
    {"testing", "test"},
    {"eval", "test"},
    {"evaluation", "test"},
});

std::string_view last_split_among(std::string_view text, std::string_view separators) {
  std::string_view last;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find_first_of(separators));
    if (const std::string_view split = split_meant_by(word); !split.empty()) last = split;
    text.remove_prefix(std::min(text.size(), word.size() + 1));
  }
  return last;
}

}  // namespace

std::string data_extension(std::string_view path) {
  std::string name = lower_case(path.substr(path.rfind('/') + 1));
  if (name.ends_with(".gz")) name.resize(name.size() - 3);
  return Path(name).extension();
}

FileKind kind_of_extension(std::string_view extension) {
  if (is_listed_name(extension, {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".tab", ".parquet",
                                 ".arrow", ".feather"})) {
    return FileKind::Rows;
  }
  if (is_listed_name(extension, {".md", ".markdown", ".mdx", ".rst", ".adoc"})) {
    return FileKind::Markup;
  }
  return is_listed_name(extension, {".txt", ".text"}) ? FileKind::Text : FileKind::Other;
}

bool describes_data(std::string_view file_name) {
  const std::string name = lower_case(file_name);
  if (kind_of_extension(data_extension(name)) == FileKind::Rows) {
    return is_listed_name(name, {"dataset_info.json", "dataset_infos.json", "dataset_dict.json",
                                 "dataset-metadata.json", "config.json"});
  }
  // In capitals they may go on, as README_zh.md and LICENSE-MIT do.
  return file_name.starts_with("README") || file_name.starts_with("LICENSE") ||
         is_listed_name(name.substr(0, name.find('.')),
                        {"readme", "license", "licence", "copying", "dataset_card", "datacard"});
}

std::string_view split_meant_by(std::string_view word) {
  const std::string lower = lower_case(word);
  for (const auto& [written, split] : kSplitWords) {
    if (written == lower) return split;
  }
  return {};
}

std::string_view split_in_path(std::string_view path) {
  const std::string_view of_folder = last_split_among(path, "/");
  return of_folder.empty() ? last_split_among(path, kWordSeparators) : of_folder;
}

bool path_has_words(std::string_view path, std::string_view words) {
  const std::string text = "/" + lower_case(path) + "/";
  const std::string wanted = lower_case(words);
  const auto separates = [&](std::size_t at) {
    return at < text.size() && kWordSeparators.find(text[at]) != std::string_view::npos;
  };
  for (std::size_t at = text.find(wanted, 1); at != std::string::npos;
       at = text.find(wanted, at + 1)) {
    if (separates(at - 1) && separates(at + wanted.size())) return true;
  }
  return false;
}

std::string list_files(const std::vector<std::string>& names) {
  constexpr std::size_t kMaxNamed = 5;
  std::string list;
  for (std::size_t i = 0; i < std::min(names.size(), kMaxNamed); ++i) {
    list += fmt::format("{}{:.200}", i == 0 ? "" : ", ", names[i]);
  }
  if (names.size() > kMaxNamed) list += fmt::format(" and {} more", names.size() - kMaxNamed);
  return list;
}

}  // namespace graft
