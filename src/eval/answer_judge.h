#pragma once

#include <string>
#include <string_view>

#include "chat/chat_format.h"

namespace graft {

/// Whether a finished answer, as AnswerStream gives it, is the turn's. Reasoning and outer white
/// space do not count. Calls in a known syntax are compared by name and by their arguments' values,
/// and any others as text.
bool is_right_answer(const TrainedTurn& turn, std::string_view said);

/// False once an unfinished answer cannot become the turn's. `may_be_reasoning` says that text
/// without a tag may yet turn out to be reasoning that the prompt began.
bool may_become_right(const TrainedTurn& turn, std::string_view said, bool may_be_reasoning);

}  // namespace graft
