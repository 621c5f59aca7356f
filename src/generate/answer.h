#pragma once

#include <exception>

#include "chat/answer_stream.h"
#include "chat/chat_format.h"
#include "chat/stop_strings.h"
#include "generate/logit_rules.h"
#include "generate/scheduler.h"
#include "graft/sampling.h"
#include "grammar/constraint.h"

// The one way from logits to text, for every caller: penalties, grammars, sampling, stops and
// log-probabilities.

namespace graft {

/// What the answers to one request share.
struct GenerationSettings {
  /// `max_tokens` may be 0. Its `repetition_penalty`, `json_schema` and `logprobs` act through the
  /// fields below.
  SamplingOptions sampling;
  LogitRules rules;
  std::vector<TokenId> end_tokens;
  bool ignores_end_tokens = false;
  std::vector<TokenId> stop_tokens;
  /// If set, tokens are scored, with that many of the most likely.
  std::optional<Index> top_logprobs;
  bool scores_prompt = false;
  /// An answer continues its prompt's text, and is no turn of a conversation.
  bool raw = false;
  /// Null for a model without a tokenizer. Both must outlive the answers.
  const ChatFormat* chat = nullptr;
  /// Only for a grammar.
  const TokenIndex* token_index = nullptr;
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

/// One sequence that is being generated.
class Answer : public SequenceOwner {
 public:
  /// `settings` must outlive its calls. `draw` tells it from other answers under the same seed.
  Answer(const GenerationSettings& settings, std::span<const TokenId> prompt, Index draw);

  std::optional<Draw> draw() const override;
  std::optional<TokenId> next(const Prediction& prediction, bool last) override;
  void score(const Prediction& prediction) override;
  void started(Index cached) override { next_.cached_tokens = cached; }

 protected:
  /// Gets an event for each token. False ends the answer.
  virtual bool emit(AnswerEvent event) = 0;

 private:
  bool changes_logits() const { return constraint_ || settings_.rules.any(); }
  Draw next_draw() const;
  TokenId choose(const Prediction& prediction, std::optional<TokenScores>& scores);
  void add_token(const Prediction& prediction, AnswerEvent& event);

  const GenerationSettings& settings_;
  const std::uint64_t key_;
  Index length_;
  Index characters_ = 0;
  Penalties penalties_;
  std::optional<Constraint> constraint_;
  std::optional<AnswerStream> text_;
  StopStrings stops_{settings_.sampling.stop};
  AnswerEvent next_;
};

/// The tokens that end an answer, or a `raw` text's continuation.
std::vector<TokenId> end_tokens_of(const ChatFormat& chat, bool raw);
/// Those of a model that has no tokenizer.
std::vector<TokenId> end_tokens_of(const ModelWeights& model);

}  // namespace graft
