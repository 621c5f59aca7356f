#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "infer/paged_cache.h"
#include "infer/sampler.h"
#include "model/decoder.h"

namespace graft {

/// Continuous batching: each pass takes the next token of every running sequence, and fills up
/// with pieces of new prompts.
class Generator {
 public:
  using PromptTokens = std::span<const TokenId>;
  /// Gets each new token, and whether a length limit makes it the last. False ends that sequence.
  using OnToken = FunctionRef<bool(std::size_t prompt, TokenId token, bool last)>;

  /// All three must outlive it. The cache stays within `cache_bytes`.
  Generator(const ModelSpec& spec, Decoder& decoder, Backend& backend, Index cache_bytes);

  /// Throws InputError, before any token, if a prompt is empty, too long or has an unknown id.
  void generate(std::span<const PromptTokens> prompts, const SamplingOptions& sampling,
                OnToken on_token);

 private:
  struct Sequence {
    std::size_t prompt = 0;
    /// The prompt, then what was generated.
    std::vector<TokenId> tokens;
    Index max_length = 0;
    Index cached = 0;
    std::vector<std::int32_t> pages;
    std::optional<std::int32_t> state_row;
    bool ended = false;
  };

  Index max_length(PromptTokens prompt, const SamplingOptions& sampling) const;
  void check(PromptTokens prompt, std::size_t index) const;
  void size_cache(std::span<const PromptTokens> prompts, const SamplingOptions& sampling);
  /// How many pages fit beside the states of this many sequences.
  Index pages_beside(Index sequences) const;
  /// Whether sequences of these two lengths have the same RoPE frequencies.
  bool same_rope(Index length, Index other) const;
  void inherit_prefix(Sequence& sequence);
  /// With the last page, it gives back the state.
  void release(Sequence& sequence, Index keep_pages);
  void fill_batch(std::span<Sequence> running);

  const ModelSpec& spec_;
  Decoder& decoder_;
  Backend& backend_;
  Index cache_bytes_;
  PagedCache::Costs costs_;
  std::optional<PagedCache> cache_;
  /// The sequence that ended last. In a chat, the next prompt begins with it.
  Sequence previous_;
  Batch batch_;
};

}  // namespace graft
