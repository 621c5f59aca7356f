#include "base/json.h"
#include "platform/error.h"
#include "tokenizer/gguf/tokenizer.h"
#include "tokenizer/sentencepiece_tokenizer.h"
#include "tokenizer/text_assets.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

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

}  // namespace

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
