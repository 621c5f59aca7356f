#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"
#include "graft/reporter.h"
#include "text/text_assets.h"

namespace graft {

struct ChatSettings {
  /// Wins over the adapter's template, which wins over the model's.
  Path template_file;
  Path adapter_folder;
  /// A JSON object of template variables, or empty.
  std::string template_kwargs;
  /// Added to conversations that have no system message.
  std::optional<std::string> system;
};

/// Tokens with their labels, unshifted: a trained token's label is itself, another's kNoLabel.
struct LabelledSequence {
  std::vector<TokenId> tokens;
  std::vector<TokenId> labels;
};

/// Turns conversations into tokens, in the same way for training and for generation. A conversation
/// is `{"messages": [...], "tools": [...]}` in OpenAI's form. Safe to use from many threads.
class ChatFormat {
 public:
  ChatFormat(TextAssets assets, const ChatSettings& settings, Reporter& reporter);

  const TextAssets& assets() const;

  /// The templates in use, to be saved with what is trained.
  const TemplateSet& templates() const;

  /// The model's end tokens, and the one with which the template ends an assistant's turn.
  std::span<const TokenId> stop_tokens() const;

  /// The conversation followed by the generation prompt.
  std::vector<TokenId> encode_prompt(const Json& conversation) const;

  /// Text without a template, with the begin token that the tokenizer adds.
  std::vector<TokenId> encode_raw_prompt(std::string_view text) const;
};

/// An answer as it is compared: without reasoning or outer white space.
std::string_view final_answer(std::string_view text);

}  // namespace graft
