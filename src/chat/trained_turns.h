#pragma once

#include <cstdint>

#include "chat/turn_walk.h"

namespace graft {

/// Sets `result`'s sequences, lost targets and turns from the conversation's trained
/// turns. Time is linear in their number if the template keeps earlier turns as they were.
void encode_trained_turns(TurnWalk& walk, std::int64_t max_length, EncodedConversation& result);

}  // namespace graft
