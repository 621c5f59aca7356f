#include "server/openai/choices.h"

#include <algorithm>
#include <random>

#include "base/utf8.h"
#include "chat/chat_messages.h"

namespace graft::server {
namespace {

// JSON has no infinity. OpenAI's stand-in is this.
double finite(float logprob) { return std::max<double>(logprob, -9999); }

std::string spelling(const Tokenizer* tokenizer, TokenId token) {
  std::string bytes = tokenizer != nullptr ? tokenizer->token_bytes(token) : "";
  if (bytes.empty()) return fmt::format("token_id:{}", token);
  if (utf8::is_valid(bytes)) return bytes;
  std::string escaped = "bytes:";
  for (const char byte : bytes)
    escaped += fmt::format("\\x{:02x}", static_cast<std::uint8_t>(byte));
  return escaped;
}

Json reason_of(Finish finish) {
  if (finish == Finish::None) return nullptr;
  return finish == Finish::Stop ? "stop" : "length";
}

// Where a token's bytes lie at the start of `rest`, or nearly: a tokenizer may add or swallow white
// space, and normalise characters. Empty if they are not there.
TextRange locate(std::string_view bytes, std::string_view rest) {
  constexpr std::size_t kReach = 64;
  if (rest.starts_with(bytes)) return {0, bytes.size()};
  if (bytes.starts_with(' ') && rest.starts_with(bytes.substr(1))) return {0, bytes.size() - 1};
  if (!utf8::is_valid(bytes)) return {};
  bytes = trim_space(bytes);
  const std::size_t begin = rest.substr(0, kReach + bytes.size()).find(bytes);
  return begin == std::string_view::npos ? TextRange{} : TextRange{begin, begin + bytes.size()};
}

Index characters_in(std::string_view text) {
  return std::ranges::count_if(text, std::not_fn(utf8::is_continuation));
}

// The character of `text` at which each of its tokens begins.
std::vector<Index> offsets_in(std::string_view text, std::span<const TokenId> tokens,
                              const Tokenizer& tokenizer) {
  std::vector<Index> offsets;
  Index passed = 0;
  for (const TokenId token : tokens) {
    const std::string bytes = tokenizer.token_bytes(token);
    const bool was_put_first =
        passed == 0 && tokenizer.is_special(token) && !text.starts_with(bytes);
    const TextRange place = was_put_first ? TextRange{} : locate(bytes, text);
    const bool is_mid_character =
        place.begin < text.size() && utf8::is_continuation(text[place.begin]);
    offsets.push_back(passed + characters_in(text.substr(0, place.begin)) -
                      (is_mid_character ? 1 : 0));
    passed += characters_in(text.substr(0, place.end));
    text.remove_prefix(place.end);
  }
  return offsets;
}

class ChatChoice final : public Choice {
 public:
  ChatChoice(const AnswerRequest& request, Index index, const Tokenizer& tokenizer,
             const AnswerFormat& format)
      : request_(request), index_(index), tokenizer_(tokenizer), parser_(format.make_parser()) {}

  void add(const AnswerEvent& event) override {
    if (event.token && request_.returns_token_ids) token_ids_.push_back(*event.token);
    if (event.scores) add_scores(*event.scores);
    add_pieces(parser_->push(event.text));
    finish_ = event.finish;
    if (finish_ != Finish::None) add_pieces(parser_->finish());
  }

  Json take() override {
    Json message = take_message();
    if (message.empty() && scores_.empty() && token_ids_.empty() && finish_ == Finish::None)
      return {};
    Json choice = {
        {"index", index_},
        {request_.stream ? "delta" : "message", std::move(message)},
        {"logprobs", nullptr},
        {"finish_reason",
         call_count_ > 0 && finish_ == Finish::Stop ? Json("tool_calls") : reason_of(finish_)}};
    if (request_.settings.top_logprobs) {
      choice["logprobs"] = {{"content", std::exchange(scores_, Json::array())},
                            {"refusal", nullptr}};
    }
    if (request_.returns_token_ids) choice["token_ids"] = std::exchange(token_ids_, {});
    return choice;
  }

 private:
  Json describe(const ScoredToken& scored) const {
    const std::string bytes = tokenizer_.token_bytes(scored.token);
    return {{"token", spelling(&tokenizer_, scored.token)},
            {"logprob", finite(scored.logprob)},
            {"bytes", std::vector<std::uint8_t>(bytes.begin(), bytes.end())}};
  }

  void add_scores(const TokenScores& scores) {
    Json& entry = scores_.emplace_back(describe(scores.chosen));
    Json& best = entry["top_logprobs"] = Json::array();
    for (const ScoredToken& each : scores.best) best.push_back(describe(each));
  }

  void add_pieces(const std::vector<AnswerPiece>& pieces) {
    for (const AnswerPiece& piece : pieces) {
      if (piece.kind != AnswerPiece::Kind::ToolCall) {
        (piece.kind == AnswerPiece::Kind::Content ? content_ : reasoning_) += piece.text;
        continue;
      }
      Json call = {{"id", random_id("call_")},
                   {"type", "function"},
                   {"function", {{"name", piece.function}, {"arguments", piece.text}}}};
      if (request_.stream) call["index"] = call_count_;
      ++call_count_;
      calls_.push_back(std::move(call));
    }
  }

  Json take_message() {
    Json message = Json::object();
    const bool is_first = !std::exchange(has_begun_, true);
    if (is_first) message["role"] = "assistant";
    if (is_first || !content_.empty()) {
      message["content"] =
          content_.empty() && !calls_.empty() ? Json() : Json(std::exchange(content_, {}));
    }
    if (!reasoning_.empty()) {
      // Clients look for it under either name.
      message["reasoning_content"] = reasoning_;
      message["reasoning"] = std::exchange(reasoning_, {});
    }
    if (!calls_.empty()) message["tool_calls"] = std::exchange(calls_, Json::array());
    return message;
  }

  const AnswerRequest& request_;
  Index index_;
  const Tokenizer& tokenizer_;
  std::unique_ptr<AnswerParser> parser_;
  std::string content_;
  std::string reasoning_;
  Json calls_ = Json::array();
  Index call_count_ = 0;
  Json scores_ = Json::array();
  std::vector<TokenId> token_ids_;
  Finish finish_ = Finish::None;
  bool has_begun_ = false;
};

class TextChoice final : public Choice {
 public:
  TextChoice(const AnswerRequest& request, Index index, const Tokenizer* tokenizer,
             const RawPrompt& prompt)
      : request_(request), index_(index), tokenizer_(tokenizer), prompt_(prompt) {}

  void add(const AnswerEvent& event) override {
    if (!std::exchange(has_begun_, true)) begin(event.prompt_scores);
    if (event.token && request_.returns_token_ids) token_ids_.push_back(*event.token);
    if (event.scores)
      add_scores(event.scores->chosen.token, &*event.scores, prompt_characters_ + event.offset);
    text_ += event.text;
    finish_ = event.finish;
  }

  Json take() override {
    if (text_.empty() && scores_.empty() && token_ids_.empty() && finish_ == Finish::None)
      return {};
    Json choice = {{"index", index_},
                   {"text", std::exchange(text_, {})},
                   {"logprobs", nullptr},
                   {"finish_reason", reason_of(finish_)}};
    if (request_.settings.top_logprobs) {
      for (const char* key : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) {
        choice["logprobs"][key] = scores_.empty() ? Json::array() : std::move(scores_[key]);
      }
      scores_ = {};
    }
    if (request_.returns_token_ids) choice["token_ids"] = std::exchange(token_ids_, {});
    return choice;
  }

 private:
  void begin(std::span<const TokenScores> prompt_scores) {
    if (!request_.echo && !request_.settings.top_logprobs) return;
    const std::vector<TokenId>& tokens = prompt_.tokens;
    std::string prompt = prompt_.text.value_or("");
    if (!prompt_.text && tokenizer_ != nullptr) prompt = tokenizer_->decode(tokens, false);
    prompt_characters_ = characters_in(prompt);
    if (!request_.echo) return;
    text_ = std::move(prompt);
    if (!request_.settings.top_logprobs) return;
    const std::vector<Index> offsets = tokenizer_ != nullptr
                                           ? offsets_in(text_, tokens, *tokenizer_)
                                           : std::vector<Index>(tokens.size());
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      add_scores(tokens[i], i > 0 ? &prompt_scores[i - 1] : nullptr, offsets[i]);
    }
  }

  // `offset` counts characters, from the start of the prompt.
  void add_scores(TokenId token, const TokenScores* scores, Index offset) {
    Json best;
    if (scores != nullptr) {
      for (const ScoredToken& each : scores->best) {
        best.emplace(spelling(tokenizer_, each.token), finite(each.logprob));
      }
      best[spelling(tokenizer_, token)] = finite(scores->chosen.logprob);
    }
    scores_["tokens"].push_back(spelling(tokenizer_, token));
    scores_["token_logprobs"].push_back(scores != nullptr ? Json(finite(scores->chosen.logprob))
                                                          : Json());
    scores_["top_logprobs"].push_back(std::move(best));
    scores_["text_offset"].push_back(offset);
  }

  const AnswerRequest& request_;
  Index index_;
  const Tokenizer* tokenizer_;
  const RawPrompt& prompt_;
  Index prompt_characters_ = 0;
  std::string text_;
  Json scores_;
  std::vector<TokenId> token_ids_;
  Finish finish_ = Finish::None;
  bool has_begun_ = false;
};

}  // namespace

std::unique_ptr<Choice> make_chat_choice(const AnswerRequest& request, Index index,
                                         const Tokenizer& tokenizer, const AnswerFormat& format) {
  return std::make_unique<ChatChoice>(request, index, tokenizer, format);
}

std::unique_ptr<Choice> make_text_choice(const AnswerRequest& request, Index index,
                                         const Tokenizer* tokenizer, const RawPrompt& prompt) {
  return std::make_unique<TextChoice>(request, index, tokenizer, prompt);
}

std::string random_id(std::string_view prefix) {
  std::random_device entropy;
  return fmt::format("{}{:08x}{:08x}{:08x}", prefix, entropy(), entropy(), entropy());
}

}  // namespace graft::server
