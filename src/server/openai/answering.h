#pragma once

#include <atomic>

#include "server/http/connection.h"
#include "server/inference_loop.h"
#include "server/openai/request.h"

namespace graft::server {

/// The two routes that generate. Any number of connections' threads may use it at once.
class Answering {
 public:
  struct Limits {
    Index vocabulary = 0;
    Index max_length = 0;
    /// Running and waiting, for a slot too.
    Index max_answers = 0;
  };

  /// `plain_end_tokens` are for a model that has no tokenizer.
  Answering(AdapterRegistry& adapters, InferenceLoop& loop, const Limits& limits,
            std::vector<TokenId> plain_end_tokens)
      : adapters_(adapters),
        loop_(loop),
        limits_(limits),
        plain_end_tokens_(std::move(plain_end_tokens)) {}

  Index max_length() const { return limits_.max_length; }

  /// `key` stands for the caller's. `body` is let go of before the answers begin.
  void answer(Api api, Json body, const Digest& key, Connection& connection);

 private:
  class Exchange;

  /// Room for that many answers, for as long as the result lives. Throws HttpError 503.
  std::shared_ptr<void> take_room(Index answers);

  AdapterRegistry& adapters_;
  InferenceLoop& loop_;
  const Limits limits_;
  const std::vector<TokenId> plain_end_tokens_;
  std::atomic<Index> answers_ = 0;
};

}  // namespace graft::server
