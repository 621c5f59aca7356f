#include "chat/usage/saved_usage.h"

#include <utility>

#include "base/json.h"
#include "formats/sampling_defaults.h"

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

void SavedUsage::keep_sampling_of(const Path& adapter) {
  Json config = Json::object();
  set_folder_sampling(saved_sampling(adapter), config);
  if (!config.empty()) generation_config = dump_json(config, 2) + "\n";
}

void SavedUsage::write(const Path& folder) const {
  make_folder(folder);
  if (!tokenizer.empty()) save_text_assets(tokenizer, templates, folder);
  if (!generation_config.empty())
    write_file_atomically(folder / kGenerationFile, generation_config);
  write_file_atomically(folder / kUsageFile, record.text());
}

}  // namespace graft
