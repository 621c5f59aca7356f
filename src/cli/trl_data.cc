#include "cli/trl_data.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "base/paths.h"

namespace graft::cli {
namespace {

// The datasets library takes a file whose name has the split's as one of its words.
bool names_split(const Path& entry, const std::string& split) {
  const std::string name = "-" + entry.filename().string() + "-";
  const auto separates = [](char letter) {
    return std::string_view("-._ 0123456789").find(letter) != std::string_view::npos;
  };
  for (const std::string& word : {split, split + "ing"}) {
    for (std::size_t at = name.find(word); at != std::string::npos; at = name.find(word, at + 1)) {
      if (at > 0 && separates(name[at - 1]) && separates(name[at + word.size()])) return true;
    }
  }
  return false;
}

// As `data/train-0000*.parquet`, if there is such a pattern that takes no other file.
std::optional<Path> pattern_of(std::vector<Path> files) {
  std::ranges::sort(files);
  const std::string first = files.front().filename();
  const std::string last = files.back().filename();
  const std::string start(first.begin(), std::ranges::mismatch(first, last).in1);
  const Path folder = files.front().parent_path();
  std::vector<Path> taken = entries_of(folder);
  std::erase_if(taken, [&](const Path& entry) {
    return entry.extension() != ".parquet" || !entry.stem().string().starts_with(start);
  });
  std::ranges::sort(taken);
  if (taken != files || start.find('*') != std::string::npos) return std::nullopt;
  return folder / (start + "*.parquet");
}

}  // namespace

Path find_split(const Path& folder, const std::string& split) {
  if (!is_folder(folder)) {
    fail_input(
        "it is no local file or folder; save a set from the hub with load_dataset(...).to_parquet");
  }
  std::vector<Path> found;
  for (const Path& place : {folder, folder / "data"}) {
    for (const Path& entry : entries_of(place)) {
      if (names_split(entry, split)) found.push_back(entry);
    }
  }
  if (found.size() == 1) return found.front();
  if (found.empty()) fail_input("its folder has no file for the split '{:.100}'", split);
  if (std::optional<Path> pattern = pattern_of(found)) return *pattern;
  fail_input("the split '{:.100}' is {} files that are not Parquet shards of one name; join them",
             split, found.size());
}

std::string find_listed_split(const ConfigEntry& datasets, const std::string& split) {
  const bool is_nested = datasets.form == ConfigEntry::Form::Nested;
  const Json sets = is_nested ? parse_json(datasets.value, datasets.key) : Json::array();
  if (sets.size() != 1 || !sets[0].is_object()) fail_input("list one set, with its data_files");
  for (const auto& [key, value] : sets[0].items()) {
    const bool is_format =
        value == "json" || value == "csv" || value == "parquet" || value == "arrow";
    if (key == "path" && !is_format) {
      fail_input("its path is {:.100}, not json, csv, parquet or arrow", dump_json(value));
    }
    if (key != "path" && key != "data_files" && !value.is_null() &&
        (key != "split" || value != "train")) {
      fail_input("its key {:.100} cannot be followed", key);
    }
  }
  Json files = sets[0].value("data_files", Json());
  if (!files.is_object()) files = Json{{"train", files}};
  const Json& listed = files[split];
  const Json& file = listed.is_array() && listed.size() == 1 ? listed[0] : listed;
  if (!file.is_string()) fail_input("its data_files need one file for the split '{:.100}'", split);
  return file;
}

}  // namespace graft::cli
