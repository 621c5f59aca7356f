#pragma once

#include <string_view>
#include <vector>

#include "chat/conversation/field_set.h"

// Why a row has no one meaning, and what to type. Each throws InputError.
namespace graft {

/// `source`, here and below, is the option that names a column, such as "prompt-column".
[[noreturn]] void refuse_missing_column(std::string_view name, std::string_view source,
                                        const FieldSet& fields);

/// `given` is the prompt or the answer, and the row lacks the other.
[[noreturn]] void refuse_half_pair(std::string_view given, const Json& row);

[[noreturn]] void refuse_candidates(const std::vector<NamedValue>& candidates,
                                    std::string_view source);

[[noreturn]] void refuse_unknown_row(const FieldSet& fields, const Json& row);

/// Returns only if no other field looks like the answer to the field `text`, or its question.
void refuse_text_with_answer(std::string_view text, const FieldSet& fields);

/// Returns only if `text` has no picture or recording in ms-swift's tags: <img>a.png</img>.
void refuse_media_tags(std::string_view text, const FieldAudit& audit);

}  // namespace graft
