#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "graft/options.h"
#include "infer/scheduler.h"
#include "lora/slot_pool.h"
#include "text/chat_format.h"

namespace graft::server {

/// One version of an adapter, as it lies in a slot. The base model is one with nothing in it.
struct ServedAdapter {
  /// By module.
  std::vector<Lora> loras;
  /// Of the weights, which is what the cache goes by.
  Digest digest{};
  Index rank = 0;
  /// With whole saved modules: the model's weights with those in place, and what holds their bytes.
  std::optional<Weights> weights;
  std::shared_ptr<const void> storage;
  /// Empty if the model has no tokenizer.
  std::optional<ChatFormat> chat;

  ActiveAdapter active() const { return {loras, weights ? &*weights : nullptr, digest}; }
  /// Of all that decides its answers: the weights and the chat templates.
  Digest fingerprint() const;
};

/// An adapter that nothing can refuse any more. It lacks only a slot for its factors.
struct CheckedAdapter {
  AdapterData data;
  std::shared_ptr<ServedAdapter> served;

  std::shared_ptr<const ServedAdapter> land(SlotPool& pool, Index slot) &&;
};

/// Reads and checks adapters for one model. One thread uses it at a time.
class AdapterLoader {
 public:
  /// `files` is the model as it was opened, and `running` as it runs. Both must outlive the
  /// adapters.
  AdapterLoader(const Checkpoint& files, const Checkpoint& running, const RuntimeOptions& runtime,
                ChatOptions chat, Reporter& reporter);

  const std::shared_ptr<const ServedAdapter>& base() const { return base_; }

  /// Both throw InputError.
  AdapterData read(const Path& path) const;
  CheckedAdapter check(const Path& path, AdapterData adapter, const SlotLayout& layout);

 private:
  ChatSettings chat_settings(const Path& adapter) const;
  std::optional<ChatFormat> chat_for(const Path& adapter) const;

  const Checkpoint& files_;
  const Checkpoint& running_;
  std::shared_ptr<Backend> backend_;
  ChatOptions chat_;
  Reporter& reporter_;
  std::shared_ptr<const ServedAdapter> base_;
};

}  // namespace graft::server
