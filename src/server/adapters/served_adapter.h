#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "adapters/slot_pool.h"
#include "api/base_model.h"
#include "chat/usage/usage.h"
#include "fabric/image.h"
#include "graft/options.h"
#include "grammar/constraint.h"
#include "runtime/model_runtime.h"
#include "server/openai/sampling_choices.h"

namespace graft::server {

struct PeerRevision {
  std::size_t peer = 0;
  std::string revision;
};

/// Where an adapter has come from, if not from a file: a store, or a step of a training run.
struct Provenance {
  std::optional<PeerRevision> revision;
  std::optional<Index> step;
};

/// An adapter that has come from another process.
struct PulledAdapter {
  fabric::AdapterImage image;
  /// What messages call it.
  std::string source;
  Provenance provenance;
};

/// Built by the first request with a grammar. Any thread may call it.
class LazyTokenIndex {
 public:
  explicit LazyTokenIndex(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  const TokenIndex& get() {
    const std::scoped_lock lock(mutex_);
    return index_ ? *index_ : index_.emplace(tokenizer_);
  }

 private:
  const Tokenizer tokenizer_;
  std::mutex mutex_;
  std::optional<TokenIndex> index_;
};

/// One version of an adapter, as it lies in a slot. The base model is one with nothing in it.
struct ServedAdapter {
  /// By module.
  std::vector<Lora> loras;
  /// Of the weights, which is what the prefix cache goes by.
  Digest digest{};
  Index rank = 0;
  /// With whole saved modules: the model's weights with those in place.
  std::shared_ptr<const WeightSet> weights;
  /// Empty if the model has no tokenizer.
  std::optional<ChatFormat> chat;
  /// Of that tokenizer.
  std::shared_ptr<LazyTokenIndex> token_index;
  /// For what a request leaves open.
  SamplingChoices sampling;
  /// Of all that decides its answers: the model, the weights, the templates and the prompt.
  Digest fingerprint{};
  /// The same as `system_fingerprint` shows it.
  std::string version;
  Provenance provenance;

  ActiveAdapter active() const {
    return {loras, weights ? weights->active().weights : nullptr, digest};
  }
};

/// An adapter that nothing can refuse any more. It lacks only a slot for its factors.
struct CheckedAdapter {
  AdapterData data;
  std::shared_ptr<ServedAdapter> served;

  std::shared_ptr<const ServedAdapter> land(SlotPool& pool, Index slot) &&;
};

/// Reads and checks adapters for one model. Any thread may call it.
class AdapterLoader {
 public:
  /// `files` is the model as it was opened. It, `runtime` and `base_check` must
  /// outlive the adapters.
  AdapterLoader(const ModelWeights& files, ModelRuntime& runtime, const BaseCheck& base_check,
                const ChatOptions& chat, Reporter& reporter);

  const std::shared_ptr<const ServedAdapter>& base() const { return base_; }

  /// All throw InputError.
  AdapterData read(const Path& path) const;
  CheckedAdapter check(const Path& path, AdapterData adapter, const SlotLayout& layout);
  CheckedAdapter check(const PulledAdapter& pulled, const SlotLayout& layout);

  /// The last one's steps, before and after the layout's check, which gives `digest`.
  AdapterData read(const PulledAdapter& pulled);
  CheckedAdapter accept(const PulledAdapter& pulled, AdapterData adapter, const Digest& digest);

 private:
  /// A trainer's versions would each bring the same warnings.
  class FirstWarnings final : public Reporter {
   public:
    explicit FirstWarnings(Reporter& reporter) : reporter_(reporter) {}
    void warning(std::string_view message) override;

   private:
    Reporter& reporter_;
    std::mutex mutex_;
    std::set<std::uint64_t> seen_;
  };

  struct Vocabulary {
    TextAssets assets;
    std::shared_ptr<LazyTokenIndex> index = std::make_shared<LazyTokenIndex>(assets.tokenizer);
  };

  AdapterData prepare(const AdapterData& read) const;
  CheckedAdapter accept(AdapterData adapter, const Digest& digest, const Usage& usage,
                        Reporter& reporter);
  Vocabulary vocabulary_of(const Usage& usage);
  void name_version(ServedAdapter& adapter, const Usage& usage) const;

  const ModelWeights& files_;
  ModelRuntime& runtime_;
  const BaseCheck& base_check_;

  const Usage usage_;
  Reporter& reporter_;
  FirstWarnings first_warnings_;
  std::uint64_t model_fingerprint_;
  std::shared_ptr<const ServedAdapter> base_;
  std::mutex tokenizers_mutex_;
  /// Adapters' own, by a hash of their files, since most adapters hold the same one.
  std::map<std::uint64_t, Vocabulary> tokenizers_;
};

}  // namespace graft::server
