#pragma once

#include <optional>
#include <span>
#include <string>

#include "base/json_fwd.h"
#include "chat/chat_dialect.h"
#include "chat/usage/saved_usage.h"
#include "export/turn_layout.h"
#include "graft/gguf.h"
#include "graft/options.h"
#include "graft/reporter.h"

namespace graft {

/// The template and end tokens that an exported model carries.
class ExportedText {
 public:
  /// Templates that replace the model's must be valid; for the model's own, a fault is a warning.
  ExportedText(const Usage& usage, Reporter& reporter);

  /// The record, the tokenizer, and the templates with the record's defaults.
  SavedUsage saved(TemplateReader reader) const;
  /// Whether the templates or their defaults are other than the model's own.
  bool changes_templates() const { return changes_templates_; }
  const std::optional<std::string>& system() const { return record_.prompt.system; }
  const PromptFrame& frame() const { return record_.prompt.frame; }

  const Tokenizer& tokenizer() const { return assets_.tokenizer; }
  /// Without defaults.
  const TemplateSet& templates() const { return assets_.templates; }
  /// The model's end tokens, and the one that ends a turn.
  std::span<const TokenId> stop_tokens() const { return assets_.end_tokens; }
  std::optional<TokenId> end_of_turn() const;

  /// Whether there is a default template that can be rendered.
  bool renders() const { return dialect_.has_value(); }
  /// As PromptRenderer. `given` has `messages`, and may have other variables.
  std::optional<std::string> render(const Json& given) const;

 private:
  TextAssets assets_;
  UsageRecord record_;
  Path tokenizer_;
  TemplateSet chat_templates_;
  bool changes_templates_ = false;
  std::optional<ChatFormat> format_;
  /// As JSON, what every rendering gets.
  std::string variables_;
  std::optional<ChatDialect> dialect_;
};

}  // namespace graft
