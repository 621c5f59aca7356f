#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>

#include "backend/host_sampler.h"
#include "generate/logit_rules.h"
#include "grammar/constraint.h"
#include "server/adapters/registry.h"

namespace graft::server {

/// What the answers to one request share.
struct GenerationSettings {
  /// `max_tokens` may be 0.
  SamplingOptions sampling;
  LogitRules rules;
  std::vector<std::string> stop_strings;
  std::vector<TokenId> end_tokens;
  bool ignores_end_tokens = false;
  std::vector<TokenId> stop_tokens;
  /// If set, tokens are scored, with that many of the likeliest.
  std::optional<Index> top_logprobs;
  bool scores_prompt = false;
  /// An answer continues its prompt's text, and is no turn of a conversation.
  bool raw = false;
  std::optional<Grammar> grammar;
  Digest cache_scope{};
};

enum class Finish : std::uint8_t { None, Stop, Length };

/// What has become of one answer since its last event.
struct AnswerEvent {
  Index answer = 0;
  /// Only in its first event. The prompt's first token has no score.
  Index cached_tokens = 0;
  std::vector<TokenScores> prompt_scores;
  std::optional<TokenId> token;
  std::optional<TokenScores> scores;
  /// How many characters of the answer come before the token.
  Index offset = 0;
  std::string text;
  Finish finish = Finish::None;
  std::exception_ptr error;
};

/// Carries a request's answers from the model's thread to the connection's.
class Generation {
 public:
  explicit Generation(GenerationSettings settings);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  /// Abandons the answers that have not ended.
  ~Generation();

  /// One more answer, for the scheduler. `draw` tells it from others to the same prompt. `tokens`
  /// is needed only with a grammar.
  SequenceRequest add_answer(const Lease& adapter, std::vector<TokenId> prompt, Index max_length,
                             Index draw, const TokenIndex* tokens);

  /// Waits a moment for events. The last of an answer has a finish or an error.
  std::vector<AnswerEvent> take_events();

 private:
  struct Shared;
  class Answer;

  std::shared_ptr<Shared> shared_;
  Index answers_ = 0;
};

}  // namespace graft::server
