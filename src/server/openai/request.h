#pragma once

#include <limits>

#include "base/json.h"
#include "server/generation.h"

namespace graft::server {

enum class Api : std::uint8_t { Chat, Completions };

inline constexpr Index kMaxAnswersPerRequest = 256;
inline constexpr Index kUnlimited = std::numeric_limits<std::int32_t>::max();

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
  /// Without the end tokens and the grammar, which follow the adapter's template.
  GenerationSettings settings;
  bool stream = false;
  bool streams_usage = false;
  bool echo = false;
  bool returns_token_ids = false;

  Index answers() const { return n * std::max<Index>(std::ssize(prompts), 1); }
};

/// Throws HttpError 400 for a parameter that is wrong, or that would change the answer and is not
/// implemented.
AnswerRequest read_request(Api api, const Json& body, Index vocabulary);

}  // namespace graft::server
