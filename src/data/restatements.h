#pragma once

#include <span>
#include <string_view>

#include "chat/conversation/field_set.h"

namespace graft {

/// Data sets often keep a row's text in two forms. Leaves a field unused if it says nothing new:
/// one of the texts that are `said` holds it, or it is `question` and `answer` written out as one.
void dismiss_restatements(FieldSet& fields, std::span<const std::string_view> said,
                          std::string_view question, std::string_view answer);

}  // namespace graft
