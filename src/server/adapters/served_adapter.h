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
  LandedAdapter landed;
  Index rank = 0;
  /// With whole saved modules: the model's weights with those in place, and what holds their bytes.
  std::optional<Weights> weights;
  std::shared_ptr<const void> storage;
  /// Empty if the model has no tokenizer.
  std::optional<ChatFormat> chat;

  ActiveAdapter active() const {
    return {landed.loras, weights ? &*weights : nullptr, landed.digest};
  }
};

/// Reads adapters for one model, and lands them. One thread uses it at a time.
class AdapterLoader {
 public:
  /// `files` is the model as it was opened, and `running` as it runs. Both must outlive the
  /// adapters.
  AdapterLoader(const Checkpoint& files, const Checkpoint& running, const RuntimeOptions& runtime,
                ChatOptions chat, Reporter& reporter);

  const std::shared_ptr<const ServedAdapter>& base() const { return base_; }

  /// Both throw InputError.
  AdapterData read(const Path& path) const;
  std::shared_ptr<const ServedAdapter> land(const Path& path, AdapterData adapter, SlotPool& pool,
                                            Index slot);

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
