#pragma once

#include "base/json.h"
#include "server/generation.h"
#include "server/openai/sampling_choices.h"

namespace graft::server {

enum class Api : std::uint8_t { Chat, Completions };

inline constexpr Index kMaxAnswersPerRequest = 256;

/// A prompt of the completions API: text, or token ids.
struct RawPrompt {
  std::optional<std::string> text;
  std::vector<TokenId> tokens;
};

/// A request for answers, checked as far as can be without knowing its adapter.
struct AnswerRequest {
  Api api = Api::Chat;
  std::string model;
  /// For the chat API, as ChatFormat takes it, and for the other its prompts.
  Json conversation;
  std::vector<RawPrompt> prompts;
  /// Answers to each prompt.
  Index n = 1;
  /// Without what follows the adapter: the end tokens, the grammar, and what `sampling` may set.
  GenerationSettings settings;
  SamplingChoices sampling;
  bool stream = false;
  bool streams_usage = false;
  bool echo = false;
  bool returns_token_ids = false;

  Index answers() const { return n * std::max<Index>(std::ssize(prompts), 1); }
};

/// Throws HttpError 400 for a parameter that is wrong, or that would change the answer and is not
/// implemented. `key` stands for the caller's.
AnswerRequest read_request(Api api, const Json& body, const Digest& key);

/// The request's settings, with `defaults` for the choices that it leaves open.
GenerationSettings settings_with(const AnswerRequest& request, const SamplingChoices& defaults);

}  // namespace graft::server
