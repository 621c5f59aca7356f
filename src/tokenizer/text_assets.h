#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graft/reporter.h"
#include "platform/file.h"
#include "tokenizer/tokenizer.h"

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
  /// config.json, or those at which llama.cpp stops.
  std::vector<TokenId> end_tokens;
  /// Empty if the model has none.
  TemplateSet templates;
};

// Each `model` is a Hugging Face folder or a GGUF file.

bool has_tokenizer(const Path& model);

/// Reads a folder's tokenizer files as transformers does, and a GGUF file as the folder that it was
/// converted from.
TextAssets load_text_assets(const Path& model);

/// The templates of a model or an adapter, wherever transformers or llama.cpp would find them.
TemplateSet load_templates(const Path& model);

/// For work on token ids, which needs no tokenizer. Warns of one that Graft cannot read.
bool can_save_text_assets(const Path& model, Reporter& reporter);

/// Writes `model`'s tokenizer into the folder `output` as files for transformers, each atomically,
/// with `templates` as its own.
void save_text_assets(const Path& model, const TemplateSet& templates, const Path& output);

}  // namespace graft
