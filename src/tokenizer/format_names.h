#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/tokenizer_description.h"

// What the names mean that GGUF and transformers have for kinds of tokenizers. Most are taken from
// the first model that used that kind.

namespace graft {

/// The values of tokenizer.ggml.model.
enum class VocabularyKind : std::uint8_t { Merges, Pieces, PiecesWithMerges };

std::string_view name_of(VocabularyKind kind);

/// A value of tokenizer.ggml.pre, with the pipeline of the tokenizer.json that it stands for.
struct NamedPreTokenizer {
  std::string_view name;
  /// Regular expressions whose matches are cut out, one after the other.
  std::vector<std::string> cuts;
  bool ignores_merges = false;
  /// NFC, of which older files say nothing.
  bool composes = false;
  /// llama.cpp puts the begin token first unless the file says otherwise.
  bool adds_begin = false;
  /// Otherwise spaces become U+2581, and unknown characters byte tokens.
  bool is_byte_level = true;
  /// False where llama.cpp runs the name otherwise than the tokenizers that it stands for.
  bool is_written = true;
};

/// Of several that are alike, the first is the usual name.
std::span<const NamedPreTokenizer> named_pre_tokenizers();

/// Whether llama.cpp ends a generation at a token because of its text.
bool is_end_token_text(std::string_view text);

/// Whether llama.cpp lets the added tokens of a model so named take the white space after them.
bool is_stripped_by_name(std::string_view model_name);

/// Whether no model of a GGUF architecture puts a space before its text. Ollama's files do not say.
bool lacks_space_prefix(std::string_view architecture);

/// Whether a token is special, and is typed as user-defined only so that llama.cpp prints it.
bool is_printed_marker(VocabularyKind kind, std::string_view text);

/// Whether <|end|> ends only one of a turn's messages.
bool has_several_messages_a_turn(const TokenizerDescription& description);

/// Puts back what GGUF has no place for, in the vocabularies that are known to have it.
void restore_lost_settings(VocabularyKind kind, TokenizerDescription& description);

/// The class that AutoTokenizer picks for a folder.
struct TokenizerClass {
  enum class Pipeline : std::uint8_t {
    FromFiles,
    ByteLevel,
    PiecesWithPrefix,
    PiecesWithoutPrefix
  };

  Pipeline pipeline = Pipeline::FromFiles;
  /// "bos_token" and so on, where the folder does not name them.
  std::map<std::string, std::string> default_tokens;
  /// A token that is listed as extra is special, however it is declared.
  bool makes_extra_special = false;
};

/// From `model_type` in config.json and `tokenizer_class` in tokenizer_config.json.
TokenizerClass tokenizer_class(std::string_view model_type, std::string_view declared);

}  // namespace graft
