#pragma once

#include <string>

#include "chat/usage/portable_templates.h"
#include "chat/usage/usage.h"

namespace graft {

/// A result's record, tokenizer and templates, ready to be written.
struct SavedUsage {
  /// `templates` are without defaults. `chat` may be null if the record has no prompt.
  static SavedUsage of(UsageRecord record, Path tokenizer, TemplateSet templates,
                       const ChatFormat* chat, TemplateReader reader);

  /// For a result that is an adapter. `adapter` is the one that it comes from, and may be empty.
  void keep_sampling_of(const Path& adapter);

  /// Writes each file atomically.
  void write(const Path& folder) const;

  UsageRecord record;
  /// A folder or a GGUF file. Empty for none.
  Path tokenizer;
  /// With the record's defaults.
  TemplateSet templates;
  /// The text of an adapter's generation_config.json. Empty for none.
  std::string generation_config;
};

}  // namespace graft
