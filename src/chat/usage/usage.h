#pragma once

#include <optional>
#include <string>

#include "chat/usage/usage_record.h"

namespace graft {

/// All that decides how text reaches a model, or an adapter on it. The options win over the
/// adapter, which wins over the model.
struct Usage {
  /// `adapter` may be empty.
  static Usage load(const Path& model, const Path& adapter, const ChatOptions& options);

  /// The same model under an adapter with this record and these saved templates.
  Usage with_adapter(std::optional<UsageRecord> own, TemplateSet own_templates) const;
  /// Also under its tokenizer.
  Usage with_adapter(const Path& adapter) const;

  /// The record's prompt and columns, less what the options turn off.
  SavedPrompt saved_prompt() const;
  Columns saved_columns() const;
  /// Such as "system prompt and template variables": what of it the options leave in force.
  std::string describe_saved_prompt() const;
  /// The record of a result that is made under these options.
  UsageRecord record_with_options() const;

  /// From `tokenizer`, which must have one. Those of the model may be passed if they are at hand.
  TextAssets load_assets(const TextAssets* of_model = nullptr) const;
  /// `unix_time` pins the date that a template may print.
  ChatFormat chat_format(TextAssets assets, Reporter& reporter,
                         std::optional<std::int64_t> unix_time = {}) const;

  Path model;
  ChatOptions options;
  UsageRecord record;
  /// The model, or an adapter's folder that has another tokenizer.
  Path tokenizer;
  /// Without the record's defaults. Empty if neither model nor adapter has one.
  TemplateSet templates;
  bool has_adapter_templates = false;
};

/// Whether each id is the same token in both, and the same tokens begin and end a text.
bool same_vocabulary(const TextAssets& left, const TextAssets& right);

}  // namespace graft
