#include "server/openai/answering.h"

#include <algorithm>
#include <ctime>

#include "server/openai/choices.h"
#include "server/openai/long_prompts.h"

namespace graft::server {
namespace {

// Each takes some hundred bytes until its response is sent.
constexpr Index kMaxListedTokens = 2'000'000;

void check_reasoning_effort(const Json& body, const ChatFormat& chat) {
  const auto reads_it = [](const auto& named) {
    return named.second.find("reasoning_effort") != std::string::npos;
  };
  if (body.value("reasoning_effort", Json()).is_null()) return;
  if (std::ranges::any_of(chat.templates(), reads_it)) return;
  throw HttpError(400,
                  "`reasoning_effort` is not supported by this model's chat template; some take "
                  "`chat_template_kwargs` such as {\"enable_thinking\": false}",
                  "reasoning_effort");
}

}  // namespace

// One request, from its adapter's lease to its last byte.
class Answering::Exchange {
 public:
  Exchange(Answering& owner, AnswerRequest request, Connection& connection)
      : owner_(owner),
        request_(std::move(request)),
        connection_(connection),
        id_(random_id(request_.api == Api::Chat ? "chatcmpl-" : "cmpl-")) {}

  void run(Json body) {
    Lease adapter = owner_.adapters_.acquire(request_.model, [&] { connection_.check_present(); });
    chat_ = adapter->chat;
    version_ = adapter->version;
    vocabulary_ = adapter->weights ? adapter->weights->on_rank().weights().vocabulary()
                                   : owner_.limits_.vocabulary;
    for (const auto& bias : request_.settings.rules.bias) check_token(bias.first, "logit_bias");
    for (const TokenId id : request_.settings.stop_tokens) check_token(id, "stop_token_ids");
    GenerationSettings settings = settings_with(request_, adapter->sampling);
    if (request_.api == Api::Chat) {
      prepare_chat(body, settings);
    } else {
      prepare_text(settings);
    }
    body = nullptr;
    request_.conversation = nullptr;
    connection_.release_body();
    limit_listed_tokens(settings);
    settings.chat = adapter->chat ? &*adapter->chat : nullptr;
    if (settings.grammar) settings.token_index = &adapter->token_index->get();
    Generation generation(std::move(settings));
    std::vector<SequenceRequest> sequences;
    for (const RawPrompt& prompt : request_.prompts) {
      for (Index draw = 0; draw < request_.n; ++draw) {
        sequences.push_back(
            generation.add_answer(adapter, prompt.tokens, owner_.limits_.max_length, draw));
        const Index index = std::ssize(choices_);
        choices_.push_back(format_ ? make_chat_choice(request_, index, *tokenizer(), *format_)
                                   : make_text_choice(request_, index, tokenizer(), prompt));
      }
      prompt_tokens_ += std::ssize(prompt.tokens);
    }
    // From here on only the answers hold the slot, so a slow reader does not.
    adapter.reset();
    owner_.loop_.submit(std::move(sequences));
    relay(generation);
  }

 private:
  const Tokenizer* tokenizer() const { return chat_ ? &chat_->assets().tokenizer : nullptr; }

  const ChatFormat& chat_for(const char* param) const {
    if (chat_) return *chat_;
    throw HttpError(
        400,
        fmt::format(
            "`{}` needs a tokenizer, and this model has none; send token ids to /v1/completions",
            param),
        param);
  }

  void prepare_chat(const Json& body, GenerationSettings& settings) {
    const ChatFormat& chat = chat_for("messages");
    check_reasoning_effort(body, chat);
    check_size(request_.conversation, [&](const Json& part) { return chat.encode_prompt(part); });
    request_.prompts.push_back({std::nullopt, chat.encode_prompt(request_.conversation)});
    settings.grammar = format_.emplace(body, chat, request_.prompts.front().tokens).grammar();
    settings.end_tokens.assign(chat.stop_tokens().begin(), chat.stop_tokens().end());
    if (settings.grammar && settings.ignores_end_tokens) {
      throw HttpError(400, "`ignore_eos` cannot go with an answer of a fixed form", "ignore_eos");
    }
    check_length(request_.prompts.front(), settings);
  }

  void prepare_text(GenerationSettings& settings) {
    for (RawPrompt& prompt : request_.prompts) {
      if (prompt.text) {
        const ChatFormat& chat = chat_for("prompt");
        check_size(*prompt.text, [&](const Json& part) {
          return chat.encode_raw_prompt(part.get_ref<const std::string&>());
        });
        prompt.tokens = chat.encode_raw_prompt(*prompt.text);
      }
      check_length(prompt, settings);
    }
    if (!settings.sampling.stop.empty()) chat_for("stop");
    settings.end_tokens = chat_ ? chat_->assets().end_tokens : owner_.plain_end_tokens_;
  }

  const char* prompt_param() const { return request_.api == Api::Chat ? "messages" : "prompt"; }

  [[noreturn]] void refuse_length(std::string_view tokens) const {
    throw HttpError(400,
                    fmt::format("the prompt has {} tokens, but with its answer it may have {}",
                                tokens, owner_.limits_.max_length),
                    prompt_param(), "context_length_exceeded");
  }

  void check_size(const Json& prompt, PromptEncoder encode) const {
    const Index limit = owner_.limits_.max_length;
    if (is_far_too_long(prompt, limit, encode)) refuse_length(fmt::format("more than {}", limit));
  }

  void check_length(const RawPrompt& prompt, const GenerationSettings& settings) const {
    const char* param = prompt_param();
    const Index length = std::ssize(prompt.tokens);
    const Limits& limits = owner_.limits_;
    if (length == 0) throw HttpError(400, "the prompt has no tokens to continue", param);
    if (length + std::min<Index>(settings.sampling.max_tokens, 1) > limits.max_length) {
      refuse_length(std::to_string(length));
    }
    check_token(std::ranges::max(prompt.tokens), param);
  }

  void check_token(TokenId id, const char* param) const {
    if (id < vocabulary_) return;
    throw HttpError(
        400,
        fmt::format("`{}` has the token id {}, which is beyond the model's vocabulary of {}", param,
                    id, vocabulary_),
        param);
  }

  // A stream holds no scores of its answers, since it sends each at once.
  void limit_listed_tokens(GenerationSettings& settings) const {
    const Index width = request_.n * (settings.top_logprobs.value_or(0) + 1);
    const bool holds_scores = settings.top_logprobs && !request_.stream;
    Index& max_tokens = settings.sampling.max_tokens;
    // A chat that sets no length is not refused for one that it will hardly reach.
    if (holds_scores && request_.api == Api::Chat && max_tokens == kUnlimited) {
      max_tokens = kMaxListedTokens / width;
    }
    Index listed = 0;
    for (const RawPrompt& prompt : request_.prompts) {
      const Index length = std::ssize(prompt.tokens);
      if (request_.echo) listed += width * length;
      if (holds_scores) listed += width * std::min(max_tokens, owner_.limits_.max_length - length);
    }
    if (listed <= kMaxListedTokens) return;
    throw HttpError(
        400,
        fmt::format(
            "the response could list {} tokens with their alternatives, above the limit of {}; "
            "lower `n`, `max_tokens` or the number of log-probabilities, or send fewer prompts",
            listed, kMaxListedTokens),
        settings.top_logprobs ? "logprobs" : "echo");
  }

  void relay(Generation& generation) {
    for (Index open = std::ssize(choices_); open > 0;) {
      connection_.check_present();
      for (const AnswerEvent& event : generation.take_events()) {
        if (event.error) std::rethrow_exception(event.error);
        if (event.token) ++answer_tokens_;
        if (event.finish != Finish::None) --open;
        if (event.answer % request_.n == 0) cached_tokens_ += event.cached_tokens;
        choices_[event.answer]->add(event);
        if (request_.stream) send_chunk(choices_[event.answer]->take());
      }
    }
    if (request_.stream) return end_stream();
    Json choices = Json::array();
    for (const auto& choice : choices_) choices.push_back(choice->take());
    Json response = envelope(std::move(choices));
    response["usage"] = usage();
    connection_.respond(200, "application/json", dump_json(response));
  }

  void send_chunk(Json choice) {
    if (choice.is_null()) return;
    Json chunk = envelope(Json::array({std::move(choice)}));
    if (request_.streams_usage) chunk["usage"] = nullptr;
    connection_.send_event(dump_json(chunk));
  }

  void end_stream() {
    if (request_.streams_usage) {
      Json chunk = envelope(Json::array());
      chunk["usage"] = usage();
      connection_.send_event(dump_json(chunk));
    }
    connection_.send_event("[DONE]");
    connection_.end_events();
  }

  Json envelope(Json choices) const {
    const char* chat = request_.stream ? "chat.completion.chunk" : "chat.completion";
    return {{"id", id_},
            {"object", request_.api == Api::Chat ? chat : "text_completion"},
            {"created", created_},
            {"model", request_.model},
            {"system_fingerprint", version_},
            {"choices", std::move(choices)}};
  }

  Json usage() const {
    return {{"prompt_tokens", prompt_tokens_},
            {"completion_tokens", answer_tokens_},
            {"total_tokens", prompt_tokens_ + answer_tokens_},
            {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
  }

  Answering& owner_;
  AnswerRequest request_;
  Connection& connection_;
  const std::string id_;
  const std::time_t created_ = std::time(nullptr);
  std::string version_;
  std::optional<ChatFormat> chat_;
  std::optional<AnswerFormat> format_;
  std::vector<std::unique_ptr<Choice>> choices_;
  /// The adapter may have resized it.
  Index vocabulary_ = 0;
  Index prompt_tokens_ = 0;
  Index cached_tokens_ = 0;
  Index answer_tokens_ = 0;
};

std::shared_ptr<void> Answering::take_room(Index answers) {
  if (answers > limits_.max_answers) {
    throw HttpError(
        400, fmt::format("this server takes at most {} answers at once", limits_.max_answers), "n");
  }
  const Index total = answers_ += answers;
  std::shared_ptr<void> room(nullptr, [this, answers](void* /*nothing*/) { answers_ -= answers; });
  if (total <= limits_.max_answers) return room;
  throw HttpError(503, spell_options("the server's queue is full; try again, or raise @max-queue"));
}

void Answering::answer(Api api, Json body, const Digest& key, Connection& connection) {
  AnswerRequest request = read_request(api, body, key);
  const std::shared_ptr<void> room = take_room(request.answers());
  Exchange(*this, std::move(request), connection).run(std::move(body));
}

}  // namespace graft::server
