#include "config/trl_data.h"

#include "base/json.h"
#include "base/paths.h"
#include "data/data_folder.h"
#include "formats/hub_repository.h"
#include "platform/error.h"

namespace graft::config {
namespace {

std::string text_in_set(const Json& set, const char* key, const std::string& fallback = "") {
  const Json value = set.value(key, Json());
  if (value.is_null()) return fallback;
  if (!value.is_string()) fail_input("its {} must be text, not {:.100}", key, dump_json(value));
  return value;
}

void check_keys_of_set(const Json& set, bool lists_files) {
  for (const auto& [key, value] : set.items()) {
    const bool is_followed =
        key == "path" || key == "split" || key == (lists_files ? "data_files" : "name");
    if (!is_followed && !value.is_null()) fail_input("its key {:.100} cannot be followed", key);
  }
}

std::vector<std::string> data_files_of(const Json& set, const std::string& split) {
  Json files = set.value("data_files", Json());
  if (!files.is_object()) files = Json{{"train", files}};
  const Json listed = files[split].is_array() ? files[split] : Json::array({files[split]});
  std::vector<std::string> paths;
  for (const Json& file : listed) {
    if (file.is_string()) paths.push_back(file);
  }
  if (paths.empty() || paths.size() < listed.size()) {
    fail_input("its data_files name no files for the split '{:.100}'", split);
  }
  return paths;
}

TrlData find_data_of_set(const Json& set, const std::string& split) {
  const std::string path = text_in_set(set, "path");
  const bool lists_files = path == "json" || path == "csv" || path == "parquet" || path == "arrow";
  check_keys_of_set(set, lists_files);
  // A set's own split is what it adds to the rows for training.
  const std::string own = text_in_set(set, "split", "train");
  if (lists_files) return {data_files_of(set, split == "train" ? own : split)};
  if (split != "train") fail_input("{:.100} adds no rows to the split '{:.100}'", path, split);
  return find_named_data(path, text_in_set(set, "name"), own);
}

}  // namespace

TrlData find_named_data(const std::string& name, const std::string& config,
                        const std::string& split) {
  const Path place = with_home(name);
  if (is_folder(place)) {
    // A set's only config may have a name, but no folder.
    const bool is_whole = config.empty() || (config == "default" && !is_present(place / config));
    const Path folder = is_whole ? place : place / config;
    // A missing split is then named with the file's other faults, before the model is fetched.
    Reporter silent;
    choose_folder_files(folder, {.split = split, .split_by = SplitBy::File}, silent);
    return {{folder}, split};
  }
  if (is_present(place)) {
    if (split != "train") fail_input("it is one file, without a split '{:.100}'", split);
    return {{place}};
  }
  if (!is_repository(name)) {
    fail_input("'{:.100}' is no local file or folder, nor a hub dataset spelled org/name", name);
  }
  return {{"hf:" + name + (config.empty() ? "" : ":") + config}, split};
}

TrlData find_listed_data(const ConfigEntry& datasets, const std::string& split) {
  const bool is_nested = datasets.form == ConfigEntry::Form::Nested;
  TrlData all;
  for (const Json& set : is_nested ? parse_json(datasets.value, datasets.key) : Json::array({0})) {
    if (!set.is_object()) fail_input("list sets that each have a path");
    const TrlData data = find_data_of_set(set, split);
    if (!all.split.empty() && !data.split.empty() && all.split != data.split) {
      fail_input("its sets name the splits '{:.100}' and '{:.100}', and @split is one for all",
                 all.split, data.split);
    }
    if (!data.split.empty()) all.split = data.split;
    all.paths.insert(all.paths.end(), data.paths.begin(), data.paths.end());
  }
  return all;
}

}  // namespace graft::config
