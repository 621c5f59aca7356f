#pragma once

#include <string>
#include <string_view>

// The keys of a GGUF file's tokenizer.

namespace graft::gguf_keys {

inline constexpr const char* kModel = "tokenizer.ggml.model";
inline constexpr const char* kPre = "tokenizer.ggml.pre";
inline constexpr const char* kTokens = "tokenizer.ggml.tokens";
inline constexpr const char* kScores = "tokenizer.ggml.scores";
inline constexpr const char* kTypes = "tokenizer.ggml.token_type";
inline constexpr const char* kMerges = "tokenizer.ggml.merges";
inline constexpr const char* kSpacePrefix = "tokenizer.ggml.add_space_prefix";
inline constexpr const char* kPrependScheme = "tokenizer.ggml.metaspace.prepend_scheme";
inline constexpr const char* kComposes = "tokenizer.ggml.normalizer.nfc";
inline constexpr const char* kCleanSpaces = "tokenizer.ggml.clean_spaces";
inline constexpr const char* kTemplate = "tokenizer.chat_template";
inline constexpr const char* kTemplateNames = "tokenizer.chat_templates";
inline constexpr std::string_view kNamedTemplate = "tokenizer.chat_template.";

/// `role` is transformers' word: "bos", "unk" and so on.
inline std::string id_of(std::string_view role) {
  if (role == "unk") role = "unknown";
  if (role == "pad") role = "padding";
  if (role == "sep") role = "seperator";  // So spelt in the format.
  return "tokenizer.ggml." + std::string(role) + "_token_id";
}

inline std::string adds(std::string_view role) {
  return "tokenizer.ggml.add_" + std::string(role) + "_token";
}

}  // namespace graft::gguf_keys
