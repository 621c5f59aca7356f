#pragma once

#include <optional>
#include <span>

#include "base/function_ref.h"
#include "generate/scheduler.h"

namespace graft {

/// Answers a list of prompts, with a cache that is sized for them and kept for the next list.
class Generator {
 public:
  using PromptTokens = std::span<const TokenId>;
  /// Gets each new token, and whether a length limit makes it the last. False ends that sequence.
  using OnToken = FunctionRef<bool(std::size_t prompt, TokenId token, bool last)>;

  /// All three must outlive it. The cache stays within `cache_bytes`.
  Generator(const ModelSpec& spec, Decoder& decoder, Backend& backend, Index cache_bytes);

  /// Throws InputError, before any token, if a prompt is empty, too long or has an unknown id.
  void generate(
      std::span<const PromptTokens> prompts, const SamplingOptions& sampling, OnToken on_token,
      FunctionRef<void()> before_pass = [] {});

 private:
  Index max_length(PromptTokens prompt, const SamplingOptions& sampling) const;
  void check(PromptTokens prompt, std::size_t index) const;
  SchedulerLimits limits_for(std::span<const PromptTokens> prompts,
                             const SamplingOptions& sampling) const;
  Scheduler& scheduler_for(const SchedulerLimits& limits);

  const ModelSpec& spec_;
  Decoder& decoder_;
  Backend& backend_;
  Index cache_bytes_;
  KvCache::Costs costs_;
  std::optional<Scheduler> scheduler_;
};

}  // namespace graft
