#include "data/file_kind.h"

#include <fmt/core.h>

#include <algorithm>
#include <initializer_list>

#include "base/strings.h"
#include "platform/file.h"

namespace graft {
namespace {

bool is_listed_name(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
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
