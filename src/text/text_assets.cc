#include "text/text_assets.h"

#include <algorithm>
#include <array>
#include <set>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/tokenizer/tokenizer_json.h"
#include "text/utf8.h"

namespace graft {
namespace {

constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr const char* kConfigFile = "tokenizer_config.json";
constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
constexpr const char* kAddedTokensFile = "added_tokens.json";
constexpr const char* kTemplateFile = "chat_template.jinja";
constexpr const char* kTemplateJsonFile = "chat_template.json";
constexpr const char* kTemplateFolder = "additional_chat_templates";
constexpr std::size_t kMaxTemplateFileBytes = std::size_t{16} << 20;

// In the order in which transformers gives ids to those that the vocabulary lacks.
constexpr std::array kStandardNames = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};

// True of a broken link too, which is then reported and not passed over.
bool is_present(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

Json read_if_present(const Path& path) {
  return is_present(path) ? read_json_object(path) : Json::object();
}

const Json* member(const Json& object, const std::string& key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const Json::object_t& members(const Json& object) {
  return object.get_ref<const Json::object_t&>();
}

// Gives the JSON library's complaints about a file's shape that file's name.
template <class Read>
void reading(const Path& path, const Read& read) {
  try {
    read(read_if_present(path));
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    fail_input("{} is malformed: {}", path.string(), cause.substr(cause.find("] ") + 2));
  }
}

AddedToken special_token(const Json& token) {
  if (token.is_string()) return {.text = token.get<std::string>(), .special = true};
  AddedToken result = parse_added_token(token, true);
  result.special = true;
  return result;
}

// What the files beside tokenizer.json say about tokens.
class TokenSettings {
 public:
  // add_bos_token and add_eos_token are not read: beside a tokenizer.json, transformers 5 drops
  // them and leaves the matter to the post-processor.
  explicit TokenSettings(const Path& folder) {
    reading(folder / kConfigFile, [&](const Json& config) {
      if (const Json* split = member(config, "split_special_tokens"); split && split->get<bool>()) {
        fail_input("{}: split_special_tokens is not supported; set it to false",
                   (folder / kConfigFile).string());
      }
      read_special(config);
      const Json* declared = member(config, "added_tokens_decoder");
      is_legacy_ = declared == nullptr;
      if (is_legacy_) return;
      for (const auto& [id, token] : members(*declared)) {
        const Json number = parse_json(id, (folder / kConfigFile).string() + ": a token's id");
        declared_[number.get<double>()] = parse_added_token(token, false);
      }
    });
    if (!is_legacy_) return;
    reading(folder / kSpecialTokensFile, [&](const Json& file) { read_special(file); });
    reading(folder / kAddedTokensFile, [&](const Json& file) {
      for (const auto& [text, id] : members(file)) {
        declared_[id.get<double>()] = {.text = text, .normalized = true};
      }
    });
  }

  std::map<std::string, std::string> named_tokens() const {
    std::map<std::string, std::string> texts;
    for (const auto& [name, token] : named_) texts[name] = token.text;
    return texts;
  }

  // Extends tokenizer.json's added tokens.
  void add_to(std::vector<AddedToken>& tokens) const {
    std::vector<AddedToken> special;
    for (const char* name : kStandardNames) {
      if (named_.contains(name)) special.push_back(named_.at(name));
    }
    for (const auto& [name, token] : named_) special.push_back(token);
    special.insert(special.end(), extra_.begin(), extra_.end());
    std::set<std::string> special_texts;
    for (const AddedToken& token : special) special_texts.insert(token.text);

    std::set<std::string> known;
    for (const AddedToken& token : tokens) known.insert(token.text);
    for (const auto& [id, token] : declared_) {
      if (!known.insert(token.text).second && is_legacy_) continue;
      const bool is_special = is_legacy_ && special_texts.contains(token.text);
      tokens.push_back(is_special ? special_token(token.text) : token);
    }
    for (const AddedToken& token : special) {
      if (known.insert(token.text).second) tokens.push_back(token);
    }
  }

 private:
  void read_special(const Json& file) {
    for (const auto& [key, value] : members(file)) {
      const bool is_extra = key == "extra_special_tokens" || key == "additional_special_tokens";
      if (is_extra && value.is_object()) {
        for (const auto& [name, token] : members(value)) named_[name] = special_token(token);
      } else if (is_extra) {
        for (const Json& token : value) extra_.push_back(special_token(token));
      } else if (key.ends_with("_token") && (value.is_string() || value.is_object())) {
        named_[key] = special_token(value);
      }
    }
  }

  /// No added_tokens_decoder, so the two older files count.
  bool is_legacy_ = true;
  /// By the id that the file gives, which only orders them.
  std::map<double, AddedToken> declared_;
  std::map<std::string, AddedToken> named_;
  std::vector<AddedToken> extra_;
};

// The ids under `key` in the model's two configs, each one id or a list. Ids beyond the tokenizer
// are left out: they are a config class's defaults, which no text can hold.
std::vector<TokenId> config_ids(const Path& folder, const std::string& key,
                                const Tokenizer& tokenizer) {
  std::vector<TokenId> ids;
  for (const char* file : {"config.json", "generation_config.json"}) {
    const Json config = read_if_present(folder / file);
    const Json* value = member(config, key);
    if (const Json* inner = member(config, "text_config"); inner != nullptr && value == nullptr) {
      value = member(*inner, key);
    }
    if (value == nullptr) continue;
    for (const Json& id : *value) {
      if (!id.is_number_integer()) {
        fail_input("{}: {} must be a token id or a list of them", (folder / file).string(), key);
      }
      if (id.is_number_unsigned() && id.get<double>() < tokenizer.size())
        ids.push_back(id.get<TokenId>());
    }
  }
  return ids;
}

std::string read_template_file(const Path& path) {
  std::string text = read_file(path, kMaxTemplateFileBytes);
  if (!utf8::is_valid(text)) fail_input("{} is not UTF-8; convert it to UTF-8", path.string());
  return text;
}

std::vector<Path> additional_template_files(const Path& folder) {
  std::vector<Path> files;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder / kTemplateFolder, missing)) {
    if (entry.path().extension() == ".jinja") files.push_back(entry.path());
  }
  return files;
}

Path template_path(const Path& folder, const std::string& name) {
  if (name == "default") return folder / kTemplateFile;
  if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    fail_input("the chat template '{}' cannot be saved: its name must be a file's name", name);
  }
  return folder / kTemplateFolder / (name + ".jinja");
}

std::string saved_config(const Path& model) {
  Json config = read_if_present(model / kConfigFile);
  for (const char* key : {"chat_template", "auto_map", "tokenizer_file"}) config.erase(key);
  // A family's own class would rebuild the pipeline and might not tokenise as training did. This
  // one takes tokenizer.json as it is, and needs no config.json, but has no default tokens.
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  if (!config.contains("model_input_names")) {
    config["model_input_names"] = Json::array({"input_ids", "attention_mask"});
  }
  if (member(config, "eos_token") == nullptr) {
    for (const auto& [name, text] : load_text_assets(model).named_tokens) {
      if (member(config, name) == nullptr) config[name] = text;
    }
  }
  return dump_json(config, 2) + "\n";
}

}  // namespace

bool has_tokenizer(const Path& folder) { return is_present(folder / kTokenizerFile); }

TextAssets load_text_assets(const Path& folder) {
  if (!has_tokenizer(folder)) {
    fail_input(
        "{} has no tokenizer.json; transformers writes one with "
        "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)",
        folder.string());
  }
  const std::string source = (folder / kTokenizerFile).string();
  TokenizerSpec spec = parse_tokenizer_json(read_file(source, kMaxJsonFileBytes), source);
  const TokenSettings settings(folder);
  settings.add_to(spec.added_tokens);
  TextAssets assets{.tokenizer = Tokenizer(std::move(spec), source),
                    .named_tokens = settings.named_tokens(),
                    .templates = load_templates(folder)};

  // GPT-2's files leave the names to defaults in transformers' code; config.json has their ids.
  if (!assets.named_tokens.contains("eos_token")) {
    for (const std::string name : {"bos_token", "eos_token"}) {
      const std::vector<TokenId> ids = config_ids(folder, name + "_id", assets.tokenizer);
      if (!ids.empty()) assets.named_tokens.emplace(name, assets.tokenizer.token(ids[0]));
    }
  }
  if (const auto eos = assets.named_tokens.find("eos_token"); eos != assets.named_tokens.end()) {
    assets.eos = assets.tokenizer.find(eos->second);
  }
  std::vector<TokenId>& ends = assets.end_tokens;
  if (assets.eos) ends.push_back(*assets.eos);
  for (const TokenId id : config_ids(folder, "eos_token_id", assets.tokenizer)) {
    if (std::find(ends.begin(), ends.end(), id) == ends.end()) ends.push_back(id);
  }
  return assets;
}

TemplateSet load_templates(const Path& folder) {
  TemplateSet templates;
  if (is_present(folder / kTemplateFile)) {
    templates["default"] = read_template_file(folder / kTemplateFile);
  }
  for (const Path& file : additional_template_files(folder)) {
    templates[file.stem().string()] = read_template_file(file);
  }
  for (const char* file : {kConfigFile, kTemplateJsonFile}) {
    if (!templates.empty()) break;
    reading(folder / file, [&](const Json& config) {
      const Json* value = member(config, "chat_template");
      if (value == nullptr) return;
      if (value->is_array()) {
        for (const Json& entry : *value) {
          templates[entry.at("name").get<std::string>()] = entry.at("template").get<std::string>();
        }
      } else if (value->is_object()) {
        for (const auto& [name, text] : members(*value)) templates[name] = text.get<std::string>();
      } else {
        templates["default"] = value->get<std::string>();
      }
    });
  }
  return templates;
}

void save_text_assets(const Path& model, const TemplateSet& templates, const Path& output) {
  std::map<Path, std::string> files;
  files[output / kTokenizerFile] = read_file(model / kTokenizerFile, kMaxJsonFileBytes);
  files[output / kConfigFile] = saved_config(model);
  for (const auto& [name, text] : templates) files[template_path(output, name)] = text;
  // What an earlier save left must not mix with this one.
  std::vector<Path> stale = additional_template_files(output);
  stale.insert(stale.end(), {output / kTemplateFile, output / kTemplateJsonFile});
  for (const char* name : {kSpecialTokensFile, kAddedTokensFile, "tokenizer.model"}) {
    if (is_present(model / name)) files[output / name] = read_file(model / name, kMaxJsonFileBytes);
    stale.push_back(output / name);
  }
  for (const auto& [path, text] : files) {
    make_folder(path.parent_path());
    write_file_atomically(path, text);
  }
  for (const Path& path : stale) {
    std::error_code error;
    if (!files.contains(path)) std::filesystem::remove(path, error);
    if (error) fail("cannot remove {}: {}", path.string(), error.message());
  }
}

}  // namespace graft
