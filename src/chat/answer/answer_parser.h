#pragma once

#include <memory>

#include "chat/answer/answer_format.h"
#include "chat/answer/answer_plan.h"

namespace graft {

/// A parser that takes the reasoning off an answer's start, and leaves the rest to ContentParser.
std::unique_ptr<AnswerParser> make_answer_parser(std::shared_ptr<const AnswerPlan> plan);

}  // namespace graft
