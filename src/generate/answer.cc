#include "generate/answer.h"

#include <algorithm>
#include <functional>

#include "base/random.h"
#include "base/utf8.h"
#include "tokenizer/text_assets.h"
#include "tokenizer/token_settings.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {

Answer::Answer(const GenerationSettings& settings, std::span<const TokenId> prompt, Index draw)
    : settings_(settings),
      key_(derive_key(settings.sampling.seed, draw)),
      length_(std::ssize(prompt)),
      penalties_(settings.rules, prompt) {
  if (const ChatFormat* chat = settings.chat) {
    // So that the first word of a continued text keeps its leading space.
    constexpr std::size_t kContextTokens = 8;
    text_.emplace(chat->assets().tokenizer, settings.raw ? std::nullopt : chat->channels(),
                  prompt.last(settings.raw ? std::min(kContextTokens, prompt.size()) : 0));
  }
  if (settings.grammar)
    constraint_.emplace(*settings.grammar, *settings.token_index, settings.end_tokens);
}

Draw Answer::next_draw() const {
  const SamplingOptions& sampling = settings_.sampling;
  return {{sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p},
          Random(derive_key(key_, length_)).uniform(),
          settings_.top_logprobs.value_or(Draw::kUnscored)};
}

std::optional<Draw> Answer::draw() const {
  return changes_logits() ? std::nullopt : std::optional(next_draw());
}

void Answer::score(const Prediction& prediction) {
  next_.prompt_scores.push_back(prediction.scores());
}

std::optional<TokenId> Answer::next(const Prediction& prediction, bool last) {
  AnswerEvent event = std::exchange(next_, {});
  if (settings_.sampling.max_tokens > 0) add_token(prediction, event);
  if (last && event.finish == Finish::None) event.finish = Finish::Length;
  if (event.finish != Finish::None && text_) {
    event.text += stops_.push(text_->finish());
    event.text += stops_.finish();
    if (stops_.stopped()) event.finish = Finish::Stop;
  }
  const std::optional<TokenId> token = event.finish == Finish::None ? event.token : std::nullopt;
  return emit(std::move(event)) ? token : std::nullopt;
}

TokenId Answer::choose(const Prediction& prediction, std::optional<TokenScores>& scores) {
  if (!changes_logits()) {
    if (settings_.top_logprobs) scores = prediction.scores();
    return prediction.token();
  }
  // Each is as large as the vocabulary, so the answers of a batch have them in turn.
  thread_local Sampler sampler;
  thread_local std::vector<float> changed;
  const std::span<const float> logits = prediction.fetch_logits();
  changed.assign(logits.begin(), logits.end());
  penalties_.apply(changed);
  if (constraint_) constraint_->mask(changed);
  const TokenId token = sampler.choose(changed, next_draw());
  if (settings_.top_logprobs) scores = score_token(logits, token, *settings_.top_logprobs);
  return token;
}

void Answer::add_token(const Prediction& prediction, AnswerEvent& event) {
  const TokenId token = choose(prediction, event.scores);
  ++length_;
  event.token = token;
  event.offset = characters_;
  if (std::ranges::count(settings_.stop_tokens, token) > 0 ||
      (!settings_.ignores_end_tokens && std::ranges::count(settings_.end_tokens, token) > 0)) {
    event.finish = Finish::Stop;
    return;
  }
  penalties_.count(token);
  if (constraint_) constraint_->accept(token);
  if (!text_) return;
  const std::string piece = text_->push(token);
  characters_ += std::ranges::count_if(piece, std::not_fn(utf8::is_continuation));
  event.text = stops_.push(piece);
  if (stops_.stopped()) event.finish = Finish::Stop;
}

std::vector<TokenId> end_tokens_of(const ChatFormat& chat, bool raw) {
  if (raw) return chat.assets().end_tokens;
  return {chat.stop_tokens().begin(), chat.stop_tokens().end()};
}

std::vector<TokenId> end_tokens_of(const ModelWeights& model) {
  if (model.gguf() == nullptr)
    return configured_token_ids(model.path(), "eos_token_id", model.spec().vocabulary);
  const std::vector<Index> ids = model.config().integers("eos_token_id");
  return {ids.begin(), ids.end()};
}

}  // namespace graft
