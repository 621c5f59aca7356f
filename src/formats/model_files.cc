#include "formats/model_files.h"

#include <algorithm>
#include <array>

#include "base/json.h"
#include "base/strings.h"
#include "platform/error.h"

namespace graft {

bool stays_inside(std::string_view name) {
  if (name.find('\0') != std::string_view::npos) return false;
  const std::string closed = fmt::format("/{}/", name);
  return !contains(closed, "//") && !contains(closed, "/./") && !contains(closed, "/../");
}

std::vector<std::string> list_model_folder(const Path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  const auto options = std::filesystem::directory_options::skip_permission_denied;
  std::filesystem::recursive_directory_iterator entry(folder, options, error);
  for (; !error && entry != end(entry); entry.increment(error)) {
    if (entry.depth() > 0) entry.disable_recursion_pending();
    std::error_code broken_link;
    if (entry->is_regular_file(broken_link)) {
      names.push_back(entry->path().lexically_relative(folder));
    }
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> select_settings_files(std::span<const std::string> names) {
  constexpr std::array kAlways = {"config.json",
                                  "generation_config.json",
                                  "tokenizer.json",
                                  "tokenizer_config.json",
                                  "special_tokens_map.json",
                                  "added_tokens.json",
                                  "chat_template.jinja",
                                  "chat_template.json",
                                  "tokenizer.model",
                                  "graft.json"};
  constexpr std::array kInPlaceOfTokenizerJson = {"vocab.json", "merges.txt"};
  const auto has = [](const auto& list, std::string_view name) {
    return std::ranges::find(list, name) != list.end();
  };
  const bool has_tokenizer_json = has(names, "tokenizer.json");
  std::vector<std::string> selected;
  for (const std::string& name : names) {
    if (has(kAlways, name) || (!has_tokenizer_json && has(kInPlaceOfTokenizerJson, name)) ||
        (name.starts_with("additional_chat_templates/") && name.ends_with(".jinja"))) {
      selected.push_back(name);
    }
  }
  return selected;
}

std::map<std::string, std::vector<std::string>> read_weights_index(const Path& index) {
  const Json root = read_json_object(index);
  const auto weight_map = root.find("weight_map");
  if (weight_map == root.end() || !weight_map->is_object() || weight_map->empty()) {
    fail_input("{}: expected a 'weight_map' from tensor names to files", index.string());
  }
  std::map<std::string, std::vector<std::string>> shards;
  for (const auto& [tensor, shard] : weight_map->get_ref<const Json::object_t&>()) {
    if (!shard.is_string() || !stays_inside(shard.get_ref<const std::string&>())) {
      fail_input(
          "{}: tensor '{:.200}' is put in {:.200}, which is not a file in the model's folder",
          index.string(), tensor, dump_json(shard));
    }
    shards[shard.get<std::string>()].push_back(tensor);
  }
  return shards;
}

bool has_gguf_ending(std::string_view name) { return lower_case(name).ends_with(".gguf"); }

std::string list_gguf_models(std::string_view prefix, std::span<const std::string> names) {
  constexpr int kMaxListed = 50;
  std::string lines;
  int count = 0;
  for (const std::string& name : names) {
    const bool is_later_shard = name.size() >= 20 && name.substr(name.size() - 14, 4) == "-of-" &&
                                name.substr(name.size() - 20, 6) != "-00001";
    const bool is_vision_tower = Path(name).filename().string().starts_with("mmproj");
    if (!has_gguf_ending(name) || is_later_shard || is_vision_tower) continue;
    if (++count <= kMaxListed) lines += fmt::format("\n  {}{:.200}", prefix, name);
  }
  if (count > kMaxListed) lines += fmt::format("\n  and {} more", count - kMaxListed);
  return lines;
}

void refuse_missing_weights(std::string_view model, std::span<const std::string> names,
                            char separator) {
  const auto find = [&](std::string_view start, std::string_view end) {
    const auto found = std::ranges::find_if(names, [&](const std::string& name) {
      return name.starts_with(start) && name.ends_with(end);
    });
    return found == names.end() ? nullptr : &*found;
  };
  if (find("adapter_config.json", "") != nullptr) {
    fail_input("{} is an adapter, not a model; name its base model and pass it with @adapter",
               model);
  }
  if (const std::string* shard = find("model-", ".safetensors")) {
    fail_input("{} has shards such as {:.200} but no {}; copy or download that too", model, *shard,
               kWeightsIndexFile);
  }
  const std::string prefix =
      model.ends_with(separator) ? std::string(model) : fmt::format("{}{}", model, separator);
  if (const std::string choices = list_gguf_models(prefix, names); !choices.empty()) {
    fail_input("{} holds GGUF files; name one of them:{}", model, choices);
  }
  if (const std::string* pickle = find("pytorch_model", ".bin")) {
    fail_input(
        "{} has its weights only as {:.200}, a Python pickle, which Graft does not read; load it "
        "in transformers and call save_pretrained to get safetensors",
        model, *pickle);
  }
  fail_input("{} has no weights: expected {} or {}", model, kWeightsFile, kWeightsIndexFile);
}

void refuse_gguf(std::string_view name) {
  fail_input("{} is a GGUF file, not safetensors; give its own path in place of the folder's",
             name);
}

}  // namespace graft
