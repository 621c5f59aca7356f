#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "export/turn_layout.h"
#include "graft/gguf.h"
#include "graft/options.h"
#include "graft/reporter.h"
#include "text/chat_dialect.h"

namespace graft {

/// The templates of `options`' file, or else those saved with `adapter`, whose path may be empty.
TemplateSet chosen_templates(const ChatOptions& options, const Path& adapter);

/// The template and end tokens that an exported model carries.
class ExportedText {
 public:
  /// `chosen` replace the model's templates, if there are any. Those must be valid; for the model's
  /// own, a fault is a warning.
  ExportedText(const Path& model, const TemplateSet& chosen, const ChatOptions& options,
               Reporter& reporter);

  const Tokenizer& tokenizer() const { return assets_.tokenizer; }
  const TemplateSet& templates() const { return assets_.templates; }
  /// The model's end tokens, and the one that ends a turn.
  std::span<const TokenId> stop_tokens() const { return assets_.end_tokens; }
  std::optional<TokenId> end_of_turn() const;

  /// Whether there is a default template that can be rendered.
  bool renders() const { return dialect_.has_value(); }
  /// As PromptRenderer. `more` are further variables, such as tools.
  std::optional<std::string> render(std::span<const Turn> turns, const Json& more) const;

 private:
  TextAssets assets_;
  /// As JSON, what every rendering gets.
  std::string variables_;
  std::optional<ChatDialect> dialect_;
};

}  // namespace graft
