#include "tokenizer/text_assets.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "tokenizer/gguf/tokenizer.h"
#include "tokenizer/pipeline/tokenizer_json.h"
#include "tokenizer/sentencepiece_tokenizer.h"
#include "tokenizer/token_settings.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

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

  // Ids beyond the tokenizer are a config class's defaults, which no text can hold.
  const TokenId size = assets.tokenizer.size();
  // GPT-2's files leave the names to defaults in transformers' code; config.json has their ids.
  if (!assets.named_tokens.contains("eos_token")) {
    for (const std::string name : {"bos_token", "eos_token"}) {
      const std::vector<TokenId> ids = configured_token_ids(model, name + "_id", size);
      if (!ids.empty()) assets.named_tokens.emplace(name, assets.tokenizer.token(ids[0]));
    }
  }
  if (const auto eos = assets.named_tokens.find("eos_token"); eos != assets.named_tokens.end()) {
    assets.eos = assets.tokenizer.find(eos->second);
  }
  std::vector<TokenId>& ends = assets.end_tokens;
  if (assets.eos) ends.push_back(*assets.eos);
  for (const TokenId id : configured_token_ids(model, "eos_token_id", size)) {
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

}  // namespace graft
