#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>

#include "backend/host_sampler.h"
#include "generate/answer.h"
#include "server/adapters/registry.h"

namespace graft::server {

/// Carries a request's answers from the model's thread to the connection's.
class Generation {
 public:
  explicit Generation(GenerationSettings settings);
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  /// Abandons the answers that have not ended.
  ~Generation();

  /// One more answer, for the scheduler. `draw` tells it from others to the same prompt.
  SequenceRequest add_answer(const Lease& adapter, std::vector<TokenId> prompt, Index max_length,
                             Index draw);

  /// Waits a moment for events. The last of an answer has a finish or an error.
  std::vector<AnswerEvent> take_events();

 private:
  struct Shared;
  class PostedAnswer;

  std::shared_ptr<Shared> shared_;
  Index answers_ = 0;
};

}  // namespace graft::server
