#pragma once

#include <optional>

#include "chat/answer/answer_plan.h"
#include "grammar/grammar.h"
#include "tokenizer/tokenizer.h"

namespace graft {

/// The answers that `plan` allows, or nothing if it allows any. Throws InputError, naming the
/// parameter, for what cannot be enforced.
std::optional<Grammar> answer_grammar(const AnswerPlan& plan, const Tokenizer& tokenizer);

}  // namespace graft
