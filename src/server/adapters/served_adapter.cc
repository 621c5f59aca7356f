#include "server/adapters/served_adapter.h"

#include <algorithm>

#include "adapters/vocabulary.h"
#include "base/json.h"
#include "chat/usage/token_claims.h"
#include "model/adapter_order.h"
#include "tokenizer/tokenizer_files.h"

namespace graft::server {
namespace {

// PEFT saves a copy of the embedding or the head beside LoRA on it.
bool changes_nothing(const SavedModule& saved, const ModelWeights& model) {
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

std::optional<UsageRecord> record_of(const PulledAdapter& pulled) {
  const std::string& text = pulled.image.manifest.texts.usage;
  if (text.empty()) return std::nullopt;
  return UsageRecord::parse(text, fmt::format("{}: {}", pulled.source, kUsageFile));
}

// The part of a record that decides an answer.
std::string prompt_text(const Usage& usage) {
  const UsageRecord record = usage.record_with_options();
  return UsageRecord{.prompt = record.prompt, .allow_dropped = record.allow_dropped}.text();
}

std::uint64_t hash_tokenizer_files(const Path& folder) {
  std::uint64_t hash = 0;
  for (const char* name :
       {kTokenizerFile, kPiecesFile, kConfigFile, kSpecialTokensFile, kAddedTokensFile}) {
    hash =
        hash_text(is_file(folder / name) ? read_file(folder / name, kMaxJsonFileBytes) : "", hash);
  }
  return hash;
}

}  // namespace

std::shared_ptr<const ServedAdapter> CheckedAdapter::land(SlotPool& pool, Index slot) && {
  served->loras = pool.land(slot, std::exchange(data, {}));
  return std::move(served);
}

AdapterLoader::AdapterLoader(const ModelWeights& files, ModelRuntime& runtime,
                             const BaseCheck& base_check, const ChatOptions& chat,
                             Reporter& reporter)
    : files_(files),
      runtime_(runtime),
      base_check_(base_check),

      usage_(Usage::load(files.path(), {}, chat)),
      reporter_(reporter),
      first_warnings_(reporter),
      model_fingerprint_(files.fingerprint()) {
  const auto base = std::make_shared<ServedAdapter>();
  if (has_tokenizer(files.path())) {
    const Vocabulary vocabulary{usage_.load_assets()};
    base->chat = usage_.chat_format(vocabulary.assets, reporter);
    base->token_index = vocabulary.index;
  }
  base->sampling = read_sampling_defaults(files.path());
  name_version(*base, usage_);
  base_ = base;
}

void AdapterLoader::FirstWarnings::warning(std::string_view message) {
  constexpr std::size_t kMaxKept = 4096;
  const std::scoped_lock lock(mutex_);
  if (seen_.size() == kMaxKept) seen_.clear();
  if (seen_.insert(hash_text(message)).second) reporter_.warning(message);
}

AdapterLoader::Vocabulary AdapterLoader::vocabulary_of(const Usage& usage) {
  constexpr std::size_t kMaxKept = 8;
  const TextAssets* usual = base_->chat ? &base_->chat->assets() : nullptr;
  if (usage.tokenizer == usage.model) return {usage.load_assets(usual), base_->token_index};
  const std::uint64_t hash = hash_tokenizer_files(usage.tokenizer);
  const std::scoped_lock lock(tokenizers_mutex_);
  if (const auto kept = tokenizers_.find(hash); kept != tokenizers_.end()) return kept->second;
  if (tokenizers_.size() == kMaxKept) tokenizers_.clear();
  return tokenizers_.emplace(hash, Vocabulary{usage.load_assets(usual)}).first->second;
}

void AdapterLoader::name_version(ServedAdapter& adapter, const Usage& usage) const {
  Sha256 hasher;
  hasher.add_value(model_fingerprint_);
  hasher.add_value(adapter.digest);
  for (const auto& [name, source] : adapter.chat ? adapter.chat->templates() : TemplateSet()) {
    hasher.add_text(name);
    hasher.add_text(source);
  }
  hasher.add_text(prompt_text(usage));
  if (usage.tokenizer != usage.model) hasher.add_text(token_claims(usage.tokenizer));
  adapter.fingerprint = hasher.finish();
  adapter.version = "fp_" + to_hex(std::span(adapter.fingerprint).first(8));
}

AdapterData AdapterLoader::prepare(const AdapterData& read) const {
  AdapterData adapter = adapter_in_stored_order(with_resized_ends_merged(read, files_), files_);
  std::erase_if(adapter.saved,
                [this](const SavedModule& saved) { return changes_nothing(saved, files_); });
  for (const SavedModule& saved : adapter.saved)
    check_finite(saved, files_.modules()[saved.module]);
  return adapter;
}

AdapterData AdapterLoader::read(const Path& path) const {
  const AdapterData adapter = read_adapter(path, files_, reporter_);
  base_check_.check(path);
  return prepare(adapter);
}

CheckedAdapter AdapterLoader::check(const Path& path, AdapterData adapter,
                                    const SlotLayout& layout) {
  const Digest digest = layout.check(adapter);
  CheckedAdapter checked = accept(std::move(adapter), digest, usage_.with_adapter(path), reporter_);
  checked.served->sampling = read_sampling_defaults(path).over(base_->sampling);
  return checked;
}

AdapterData AdapterLoader::read(const PulledAdapter& pulled) {
  const PeftFolder peft = pulled.image.open(pulled.source, first_warnings_);
  const AdapterData adapter = resolve_adapter(peft, files_, first_warnings_);
  if (const std::optional<UsageRecord> record = record_of(pulled); record && record->base) {
    base_check_.check(*record->base, pulled.source);
  }
  if (base_->chat) {
    check_token_claims(pulled.image.manifest.texts.tokens, base_->chat->assets().tokenizer,
                       pulled.source);
  }
  return prepare(adapter);
}

CheckedAdapter AdapterLoader::check(const PulledAdapter& pulled, const SlotLayout& layout) {
  AdapterData adapter = read(pulled);
  const Digest digest = layout.check(adapter);
  return accept(pulled, std::move(adapter), digest);
}

CheckedAdapter AdapterLoader::accept(const PulledAdapter& pulled, AdapterData adapter,
                                     const Digest& digest) {
  const Usage usage = usage_.with_adapter(record_of(pulled), pulled.image.manifest.texts.templates);
  CheckedAdapter checked = accept(std::move(adapter), digest, usage, first_warnings_);
  checked.served->provenance = pulled.provenance;
  return checked;
}

CheckedAdapter AdapterLoader::accept(AdapterData adapter, const Digest& digest, const Usage& usage,
                                     Reporter& reporter) {
  const auto served = std::make_shared<ServedAdapter>();
  served->digest = digest;
  served->sampling = base_->sampling;
  for (const LoraPair& pair : adapter.pairs) served->rank = std::max(served->rank, pair.rank());
  const std::optional<ChatFormat>& usual = base_->chat;
  const auto stops_at = [&](TokenId token) {
    return std::ranges::count(usual->stop_tokens(), token) > 0;
  };
  const bool has_text = usual || usage.tokenizer != usage.model;
  const bool differs =
      has_text && (usage.tokenizer != usage.model || usage.templates != usage_.templates ||
                   prompt_text(usage) != prompt_text(usage_) ||
                   !std::ranges::all_of(usage.record.stop_tokens, stops_at));
  served->chat = usual;
  served->token_index = base_->token_index;
  if (differs) {
    const Vocabulary vocabulary = vocabulary_of(usage);
    served->chat = usage.chat_format(vocabulary.assets, reporter);
    served->token_index = vocabulary.index;
  }
  name_version(*served, usage);
  if (!adapter.saved.empty()) {
    served->weights =
        runtime_.add_adapter({.saved = adapter.saved, .storage = adapter.storage}, false);
  }
  return {std::move(adapter), served};
}

}  // namespace graft::server
