#pragma once

#include <optional>
#include <string>

#include "chat/conversation/conversation.h"
#include "chat/conversation/field_set.h"

// Which stretches of an assistant's turn are trained. What cannot be honoured throws InputError.
namespace graft {

/// A mask's value: true, false, 1 or 0, perhaps as text. The first gives nothing for any other.
std::optional<bool> switch_in(const NamedValue& mask);
bool read_switch(const NamedValue& mask, const FieldAudit& audit);

void append_text(Passage& passage, std::string text, bool trained);

/// Adds what `more` says and calls to the same turn.
void extend_turn(ChatMessage& turn, ChatMessage more);

/// Axolotl's list of `begin_offset`, `end_offset` and `train`, in characters with both ends
/// included. Only what it marks as trained is.
void apply_offsets(const NamedValue& offsets, const FieldAudit& audit, ChatMessage& message);

void mask_whole_turn(ChatMessage& message);

/// Sets `trained` from the turn's parts. Only a turn that is trained in part keeps its stretches.
void settle_masks(ChatMessage& message);

}  // namespace graft
