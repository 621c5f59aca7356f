#pragma once

#include <string>
#include <vector>

#include "base/function_ref.h"
#include "base/json_fwd.h"
#include "base/paths.h"
#include "base/token.h"
#include "tokenizer/format_names.h"

// The files of a Hugging Face folder that are about text.

namespace graft {

inline constexpr const char* kTokenizerFile = "tokenizer.json";
inline constexpr const char* kPiecesFile = "tokenizer.model";
inline constexpr const char* kConfigFile = "tokenizer_config.json";
inline constexpr const char* kSpecialTokensFile = "special_tokens_map.json";
inline constexpr const char* kAddedTokensFile = "added_tokens.json";
inline constexpr const char* kTemplateFile = "chat_template.jinja";
inline constexpr const char* kTemplateJsonFile = "chat_template.json";
inline constexpr const char* kTemplateFolder = "additional_chat_templates";

/// Throws InputError unless the folder has a tokenizer.json or a tokenizer.model.
void require_tokenizer(const Path& folder);

/// An empty object if the file is missing.
Json read_if_present(const Path& path);

/// Null if the key is missing or its value is null.
const Json* member(const Json& object, const std::string& key);

/// Calls `read` with `read_if_present(path)`, and names the file in complaints about its shape.
void reading(const Path& path, FunctionRef<void(const Json&)> read);

std::string read_template_file(const Path& path);

/// The file of `--chat-template`.
std::string read_given_template(const Path& path);

/// The ids below `vocabulary` that the model's two configs have under `key`, as one id or a list.
std::vector<TokenId> configured_token_ids(const Path& folder, const std::string& key,
                                          std::int64_t vocabulary);

std::vector<Path> additional_template_files(const Path& folder);

TokenizerClass tokenizer_class(const Path& folder);

}  // namespace graft
