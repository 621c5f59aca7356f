#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "text/tokenizer.h"

namespace graft {

/// A model's chat templates by name: "default", and in some models "tool_use" and others.
using TemplateSet = std::map<std::string, std::string>;

/// What a model says about text.
struct TextAssets {
  Tokenizer tokenizer;
  /// "bos_token", "eos_token" and so on, as templates see them.
  std::map<std::string, std::string> named_tokens;
  std::optional<TokenId> eos;
  /// Every token that ends a generation: `eos`, and those of generation_config.json and
  /// config.json.
  std::vector<TokenId> end_tokens;
  /// Empty if the model has none.
  TemplateSet templates;
};

bool has_tokenizer(const Path& folder);

/// Reads a Hugging Face folder's tokenizer files, as transformers does.
TextAssets load_text_assets(const Path& folder);

/// The templates saved in a model's or an adapter's folder, wherever transformers would find them.
TemplateSet load_templates(const Path& folder);

/// Writes `model`'s tokenizer files into `output`, each atomically, with `templates` as its own.
void save_text_assets(const Path& model, const TemplateSet& templates, const Path& output);

}  // namespace graft
