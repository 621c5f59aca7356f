#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/token.h"
#include "graft/gguf.h"
#include "graft/reporter.h"
#include "platform/file.h"
#include "tokenizer/text_assets.h"

namespace graft {

/// What one class of llama.cpp's converter does with a folder's tokenizer.
struct VocabularyRecipe {
  enum class Source : std::uint8_t {
    /// tokenizer.model, with the added tokens of added_tokens.json and tokenizer_config.json.
    Pieces,
    /// The same, then tokenizer.json's added tokens. Only those marked special are control tokens.
    PiecesAndJsonTokens,
    /// A tokenizer.json with byte fallback, written as pieces whose scores are all the same.
    JsonAsPieces,
    /// The same with its merges.
    JsonAsPiecesWithMerges,
    /// Any tokenizer.json, with its merges and the name of its pre-tokenizer.
    Merges,
    /// The same, if it is byte-level.
    MergesIfByteLevelClass
  };

  enum class SpacePrefix : std::uint8_t {
    Unstated,
    /// As `add_prefix_space` in tokenizer_config.json, if that is set.
    FromConfig,
    /// Stated to be off, for a vocabulary of pieces.
    Off
  };

  /// Applied last.
  struct Override {
    /// Only for a model with this many tokens.
    std::optional<std::int64_t> if_size;
    /// Unless the folder names one.
    std::optional<TokenId> end_of_turn;
    std::optional<bool> adds_begin;
  };

  /// The token for a role ("bos", "eos", "eot", "unk") that the folder leaves open.
  struct DefaultToken {
    std::string role;
    std::string text;
  };

  /// The first that the folder has is used.
  std::vector<Source> sources = {Source::Merges};
  SpacePrefix space_prefix = SpacePrefix::Unstated;
  std::vector<Override> overrides;
  std::vector<DefaultToken> default_tokens;
  /// Marked as user-defined, so that llama.cpp prints them.
  std::vector<std::string> visible_tokens;
  /// Of several names for the same pre-tokenizer, one of these is taken.
  std::vector<std::string> preferred_pre_tokenizers;
};

/// Adds the `tokenizer.*` keys that llama.cpp's converter writes for `folder`. `vocabulary_size` is
/// the model's. Where those would give other ids than transformers does, they are mended, or else
/// there is a warning. Throws InputError for a tokenizer that llama.cpp has no equal for.
void add_gguf_vocabulary(const Path& folder, const VocabularyRecipe& recipe,
                         std::int64_t vocabulary_size, GgufMetadata& metadata, Reporter& reporter);

/// Replaces all the chat templates in `metadata`.
void set_gguf_templates(const TemplateSet& templates, GgufMetadata& metadata);

}  // namespace graft
