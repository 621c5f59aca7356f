#pragma once

#include "generate/answer.h"
#include "runtime/model_runtime.h"

namespace graft {

struct GenerationRequest {
  std::span<const TokenId> prompt;
  const GenerationSettings* settings = nullptr;
};

/// Answers a list of prompts, with a KV cache that is sized for them and kept for the next list.
class Generator {
 public:
  /// Gets an event for each new token, whose `answer` is the request's index. False ends that one.
  using OnEvent = FunctionRef<bool(const AnswerEvent&)>;

  /// Its KV cache comes out of the budget of `runtime`, which must outlive it.
  explicit Generator(ModelRuntime& runtime)
      : Generator(runtime.model().spec(), runtime.decoder(), runtime.backend(), runtime.budget(),
                  [&runtime] { runtime.model().check_unchanged(); }) {}
  /// `check_weights` is called around each step, and may throw.
  Generator(const ModelSpec& spec, Decoder& decoder, Backend& backend, MemoryBudget& budget,
            std::function<void()> check_weights);

  /// Why a prompt of that length cannot be answered where a short one can, or nothing.
  std::string obstacle(Index length, const SamplingOptions& sampling) const;

  /// The options must be in range. Throws InputError, before any token, if a prompt is empty, too
  /// long or has an unknown id.
  void generate(
      std::span<const GenerationRequest> requests, const ActiveAdapter& adapter, OnEvent on_event,
      FunctionRef<void()> before_step = [] {});

 private:
  Index cache_bytes() const {
    return budget_.kv_cache_limit(held_bytes_, decoder_.reserved_bytes());
  }
  Index max_length(Index prompt_length, const SamplingOptions& sampling) const;
  void check(const GenerationRequest& request, std::size_t index, Index vocabulary) const;
  SchedulerLimits limits_for(std::span<const GenerationRequest> requests) const;
  Scheduler& scheduler_for(const SchedulerLimits& limits);

  const ModelSpec& spec_;
  Decoder& decoder_;
  Backend& backend_;
  MemoryBudget& budget_;
  std::function<void()> check_weights_;
  KvCache::Costs costs_;
  std::optional<Scheduler> scheduler_;
  Index held_bytes_ = 0;
  std::shared_ptr<void> claim_;
};

}  // namespace graft
