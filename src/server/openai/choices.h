#pragma once

#include <memory>

#include "chat/answer/answer_format.h"
#include "server/openai/request.h"

namespace graft::server {

/// One answer as an entry of a response's `choices`.
class Choice {
 public:
  virtual ~Choice() = default;

  virtual void add(const AnswerEvent& event) = 0;
  /// What has been added since the last call: a stream's next chunk, or the whole answer. Null if
  /// there is nothing to tell.
  virtual Json take() = 0;
};

/// What they are given must outlive them. `tokenizer` may be null.
std::unique_ptr<Choice> make_chat_choice(const AnswerRequest& request, Index index,
                                         const Tokenizer& tokenizer, const AnswerFormat& format);
std::unique_ptr<Choice> make_text_choice(const AnswerRequest& request, Index index,
                                         const Tokenizer* tokenizer, const RawPrompt& prompt);

/// Such as "call_5f0c…".
std::string random_id(std::string_view prefix);

}  // namespace graft::server
