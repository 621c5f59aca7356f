#pragma once

#include <cstdint>

#include "chat/answer/answer_habits.h"
#include "chat/answer/answer_request.h"

namespace graft {

/// Where the prompt leaves the reasoning.
enum class Reasoning : std::uint8_t { Never, Optional, Opened, Closed };

/// What the grammar and the parsers of one request agree on.
struct AnswerPlan {
  AnswerRequest request;
  AnswerHabits habits;
  Reasoning reasoning = Reasoning::Never;

  /// A call that the template cannot write back would fail the conversation's next request.
  bool several_calls() const { return request.several_calls && habits.several_calls; }

  /// In a JSON answer, what looks like a call is part of a value.
  bool text_before_calls() const {
    return habits.text_before_calls && request.format == ResponseFormat::Text;
  }
};

}  // namespace graft
