#include "usage/saved_usage.h"

#include <utility>

namespace graft {

SavedUsage SavedUsage::of(UsageRecord record, Path tokenizer, TemplateSet templates,
                          const ChatFormat* chat, TemplateReader reader) {
  record.chat_templates.reset();
  if (chat != nullptr) {
    if (record.prompt.raw == RawPrompts::All) record.chat_templates = templates;
    templates = portable_templates(std::move(templates), record.prompt, *chat, reader);
  }
  return {std::move(record), std::move(tokenizer), std::move(templates)};
}

void SavedUsage::write(const Path& folder) const {
  make_folder(folder);
  if (!tokenizer.empty()) save_text_assets(tokenizer, templates, folder);
  write_file_atomically(folder / kUsageFile, record.text());
}

}  // namespace graft
