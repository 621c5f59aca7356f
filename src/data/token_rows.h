#pragma once

#include <string>
#include <vector>

#include "chat/chat_format.h"
#include "chat/conversation/field_set.h"

// Rows that say for themselves what is trained. Both throw InputError.
namespace graft {

/// `input_ids` with its labels and masks, less the padding. A packed row gives several sequences.
std::vector<LabelledSequence> read_token_row(FieldSet& fields, RowUse use);

/// Text that is tokenised on its own.
struct TextSegment {
  std::string text;
  bool trained = true;
};

/// Axolotl's `segments`, each with `text` and a true or false `label`.
std::vector<TextSegment> read_segments(const NamedValue& segments, FieldAudit& audit);

}  // namespace graft
