#include "server/openai/choices.h"

#include <algorithm>
#include <random>

#include "text/utf8.h"

namespace graft::server {
namespace {

// JSON has no infinity. OpenAI's stand-in is this.
double finite(float logprob) { return std::max<double>(logprob, -9999); }

std::string spelling(const Tokenizer* tokenizer, TokenId token) {
  const std::string bytes = tokenizer != nullptr ? tokenizer->token_bytes(token) : "";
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
    if (event.scores) add_scores(event.scores->chosen.token, &*event.scores);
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
    if (tokenizer_ != nullptr) offsets_.emplace(*tokenizer_, true);
    if (request_.echo && tokenizer_ != nullptr) {
      text_ = prompt_.text ? *prompt_.text : tokenizer_->decode(prompt_.tokens, true);
    }
    if (!request_.settings.top_logprobs) return;
    for (std::size_t i = 0; i < prompt_.tokens.size(); ++i) {
      if (request_.echo) {
        add_scores(prompt_.tokens[i], i > 0 ? &prompt_scores[i - 1] : nullptr);
      } else {
        pass_over(prompt_.tokens[i]);
      }
    }
  }

  // Offsets count characters, from the start of the prompt.
  void pass_over(TokenId token) {
    if (!offsets_) return;
    offset_ += std::ranges::count_if(offsets_->push(token), std::not_fn(utf8::is_continuation));
  }

  void add_scores(TokenId token, const TokenScores* scores) {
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
    scores_["text_offset"].push_back(offset_);
    pass_over(token);
  }

  const AnswerRequest& request_;
  Index index_;
  const Tokenizer* tokenizer_;
  const RawPrompt& prompt_;
  std::optional<StreamDecoder> offsets_;
  Index offset_ = 0;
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
