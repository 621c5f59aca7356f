#include "server/adapters/served_adapter.h"

#include <algorithm>

#include "api/runtime.h"
#include "model/adapter_order.h"
#include "train/run_record.h"

namespace graft::server {
namespace {

// PEFT saves a copy of the embedding or the head beside LoRA on it.
bool changes_nothing(const SavedModule& saved, const Checkpoint& model) {
  const ModuleTensors& base = model.tensors(saved.module);
  return !saved.bias && saved.weight && base.parts.empty() && !base.form.transposed &&
         same_values(*saved.weight, base.weight);
}

void check_finite(const SavedModule& saved, const ModuleSpec& module) {
  for (const std::optional<StoredTensor>* tensor : {&saved.weight, &saved.bias}) {
    if (!*tensor) continue;
    std::vector<float> row((*tensor)->row_length());
    for (Index i = 0; i < (*tensor)->row_count(); ++i) {
      (*tensor)->decode_rows(i, row);
      graft::check_finite(row, module);
    }
  }
}

RuntimeOptions on_one_thread(RuntimeOptions runtime) {
  runtime.threads = 1;
  return runtime;
}

}  // namespace

Digest ServedAdapter::fingerprint() const {
  Sha256 hasher;
  hasher.add(std::as_bytes(std::span(digest)));
  if (!chat) return hasher.finish();
  for (const auto& [name, source] : chat->templates()) {
    for (const std::string* text : {&name, &source}) {
      hasher.add_value(text->size());
      hasher.add(std::as_bytes(std::span(*text)));
    }
  }
  return hasher.finish();
}

std::shared_ptr<const ServedAdapter> CheckedAdapter::land(SlotPool& pool, Index slot) && {
  served->loras = pool.land(slot, std::exchange(data, {}));
  return std::move(served);
}

AdapterLoader::AdapterLoader(const Checkpoint& files, const Checkpoint& running,
                             const RuntimeOptions& runtime, ChatOptions chat, Reporter& reporter)
    : files_(files),
      running_(running),
      backend_(make_backend(on_one_thread(runtime), Purpose::Inference)),
      chat_(std::move(chat)),
      reporter_(reporter) {
  const auto base = std::make_shared<ServedAdapter>();
  if (has_tokenizer(files.path())) {
    base->chat.emplace(load_text_assets(files.path()), chat_settings({}), reporter);
  }
  base_ = base;
}

ChatSettings AdapterLoader::chat_settings(const Path& adapter) const {
  return {.template_file = chat_.template_file,
          .adapter_folder = adapter,
          .template_kwargs = chat_.template_kwargs,
          .system = chat_.system};
}

std::optional<ChatFormat> AdapterLoader::chat_for(const Path& adapter) const {
  const std::optional<ChatFormat>& usual = base_->chat;
  if (!usual || !chat_.template_file.empty()) return usual;
  const TemplateSet own = load_templates(adapter);
  if (own.empty() || own == usual->templates()) return usual;
  return ChatFormat(usual->assets(), chat_settings(adapter), reporter_);
}

AdapterData AdapterLoader::read(const Path& path) const {
  AdapterData adapter = adapter_in_stored_order(read_adapter(path, files_, reporter_), files_);
  std::erase_if(adapter.saved,
                [this](const SavedModule& saved) { return changes_nothing(saved, files_); });
  for (const SavedModule& saved : adapter.saved)
    check_finite(saved, files_.modules()[saved.module]);
  for (const std::string& flag : chat_flags_left_out(path, chat_)) {
    reporter_.warning(
        fmt::format("{} was trained with {}, which is not in use now", path.string(), flag));
  }
  return adapter;
}

CheckedAdapter AdapterLoader::check(const Path& path, AdapterData adapter,
                                    const SlotLayout& layout) {
  const auto served = std::make_shared<ServedAdapter>();
  served->digest = layout.check(adapter);
  for (const LoraPair& pair : adapter.pairs) served->rank = std::max(served->rank, pair.rank());
  served->chat = chat_for(path);
  if (!adapter.saved.empty()) {
    const AdapterData whole_modules{.saved = adapter.saved, .storage = adapter.storage};
    served->weights.emplace(Weights::load(running_, &whole_modules, *backend_));
    served->storage = adapter.storage;
  }
  return {std::move(adapter), served};
}

}  // namespace graft::server
