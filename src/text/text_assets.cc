#include "text/text_assets.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "text/gguf_tokenizer.h"
#include "text/sentencepiece_tokenizer.h"
#include "text/token_settings.h"
#include "text/tokenizer/tokenizer_json.h"
#include "text/tokenizer_files.h"

namespace graft {
namespace {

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

Path template_path(const Path& folder, const std::string& name) {
  if (name == "default") return folder / kTemplateFile;
  if (name.empty() || name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    fail_input("the chat template '{}' cannot be saved: its name must be a file's name", name);
  }
  return folder / kTemplateFolder / (name + ".jinja");
}

// A family's own class would rebuild the pipeline and might not tokenise as training did. This one
// takes tokenizer.json as it is, and needs no config.json, but has no default tokens.
std::string with_plain_class(Json config) {
  for (const char* key : {"chat_template", "auto_map", "tokenizer_file"}) config.erase(key);
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  if (!config.contains("model_input_names")) {
    config["model_input_names"] = Json::array({"input_ids", "attention_mask"});
  }
  return dump_json(config, 2) + "\n";
}

void name_missing_tokens(const std::map<std::string, std::string>& named_tokens, Json& config) {
  for (const auto& [name, text] : named_tokens) {
    if (member(config, name) == nullptr) config[name] = text;
  }
}

using Files = std::map<Path, std::string>;

Files files_from_gguf(const Gguf& model) {
  const TokenizerDescription description = describe_tokenizer(model);
  Json config = description.named_tokens;
  // The rest changes no id here. It lets llama.cpp's converter write the same vocabulary again.
  config["add_bos_token"] = !description.prefix.empty();
  config["add_eos_token"] = !description.suffix.empty();
  if (!description.is_byte_level) {
    config["add_prefix_space"] =
        description.space_prefix != TokenizerDescription::SpacePrefix::Never;
    Json& special = config["extra_special_tokens"] = Json::array();
    for (const auto& [id, token] : description.added_tokens) {
      if (token.special) special.push_back(token.text);
    }
  }
  return {{kTokenizerFile, write_tokenizer_json(description, model.source())},
          {kConfigFile, with_plain_class(std::move(config))}};
}

Files files_from_folder(const Path& model) {
  Files files;
  Json config = read_if_present(model / kConfigFile);
  if (is_present(model / kTokenizerFile)) {
    files[kTokenizerFile] = read_file(model / kTokenizerFile, kMaxJsonFileBytes);
  } else {
    const TokenizerDescription description = describe_sentencepiece_folder(model);
    files[kTokenizerFile] = write_tokenizer_json(description, (model / kPiecesFile).string());
    name_missing_tokens(description.named_tokens, config);
    // The config's flags overrule those of tokenizer.json.
    if (member(config, "added_tokens_decoder") != nullptr) {
      std::map<std::string, bool> normalized;
      for (const auto& [id, token] : description.added_tokens) {
        normalized[token.text] = token.normalized;
      }
      for (Json& token : config["added_tokens_decoder"]) {
        token["normalized"] = normalized[token.at("content").get<std::string>()];
      }
    }
  }
  if (member(config, "eos_token") == nullptr) {
    name_missing_tokens(load_text_assets(model).named_tokens, config);
  }
  files[kConfigFile] = with_plain_class(std::move(config));
  for (const char* name : {kSpecialTokensFile, kAddedTokensFile, kPiecesFile}) {
    if (is_present(model / name)) files[name] = read_file(model / name, kMaxJsonFileBytes);
  }
  return files;
}

Files tokenizer_files(const Path& model) {
  if (is_gguf_file(model)) return files_from_gguf(Gguf::open(model));
  require_tokenizer(model);
  return files_from_folder(model);
}

TextAssets load_tokenizer(const Path& folder) {
  if (!is_present(folder / kTokenizerFile)) {
    TokenizerDescription description = describe_sentencepiece_folder(folder);
    auto named_tokens = description.named_tokens;
    return {.tokenizer = make_tokenizer(std::move(description), (folder / kPiecesFile).string()),
            .named_tokens = std::move(named_tokens)};
  }
  const std::string source = (folder / kTokenizerFile).string();
  TokenizerSpec spec = parse_tokenizer_json(read_file(source, kMaxJsonFileBytes), source);
  const TokenSettings settings(folder);
  settings.add_to(spec.added_tokens);
  return {.tokenizer = Tokenizer(std::move(spec), source), .named_tokens = settings.named_tokens()};
}

}  // namespace

bool has_tokenizer(const Path& model) {
  if (is_gguf_file(model)) return has_tokenizer(Gguf::open(model));
  return is_present(model / kTokenizerFile) || is_present(model / kPiecesFile);
}

TextAssets load_text_assets(const Path& model) {
  if (is_gguf_file(model)) return load_text_assets(Gguf::open(model));
  require_tokenizer(model);
  TextAssets assets = load_tokenizer(model);
  assets.templates = load_templates(model);

  // GPT-2's files leave the names to defaults in transformers' code; config.json has their ids.
  if (!assets.named_tokens.contains("eos_token")) {
    for (const std::string name : {"bos_token", "eos_token"}) {
      const std::vector<TokenId> ids = config_ids(model, name + "_id", assets.tokenizer);
      if (!ids.empty()) assets.named_tokens.emplace(name, assets.tokenizer.token(ids[0]));
    }
  }
  if (const auto eos = assets.named_tokens.find("eos_token"); eos != assets.named_tokens.end()) {
    assets.eos = assets.tokenizer.find(eos->second);
  }
  std::vector<TokenId>& ends = assets.end_tokens;
  if (assets.eos) ends.push_back(*assets.eos);
  for (const TokenId id : config_ids(model, "eos_token_id", assets.tokenizer)) {
    if (std::find(ends.begin(), ends.end(), id) == ends.end()) ends.push_back(id);
  }
  return assets;
}

TemplateSet load_templates(const Path& model) {
  if (is_gguf_file(model)) return load_templates(Gguf::open(model));
  TemplateSet templates;
  if (is_present(model / kTemplateFile)) {
    templates["default"] = read_template_file(model / kTemplateFile);
  }
  for (const Path& file : additional_template_files(model)) {
    templates[file.stem().string()] = read_template_file(file);
  }
  for (const char* file : {kConfigFile, kTemplateJsonFile}) {
    if (!templates.empty()) break;
    reading(model / file, [&](const Json& config) {
      const Json* value = member(config, "chat_template");
      if (value == nullptr) return;
      if (value->is_array()) {
        for (const Json& entry : *value) {
          templates[entry.at("name").get<std::string>()] = entry.at("template").get<std::string>();
        }
      } else if (value->is_object()) {
        templates = value->get<TemplateSet>();
      } else {
        templates["default"] = value->get<std::string>();
      }
    });
  }
  return templates;
}

bool can_save_text_assets(const Path& model, Reporter& reporter) {
  if (!has_tokenizer(model)) return false;
  try {
    tokenizer_files(model);
    return true;
  } catch (const InputError& error) {
    reporter.warning(fmt::format("the result will have no tokenizer: {}", error.what()));
    return false;
  }
}

void save_text_assets(const Path& model, const TemplateSet& templates, const Path& output) {
  Files files;
  for (auto& [name, text] : tokenizer_files(model)) files[output / name] = std::move(text);
  for (const auto& [name, text] : templates) files[template_path(output, name)] = text;
  // What an earlier save left must not mix with this one.
  std::vector<Path> stale = additional_template_files(output);
  for (const char* name :
       {kTemplateFile, kTemplateJsonFile, kSpecialTokensFile, kAddedTokensFile, kPiecesFile}) {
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
