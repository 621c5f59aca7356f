#pragma once

#include <span>
#include <vector>

#include "chat/conversation/conversation.h"
#include "tokenizer/tokenizer.h"

namespace graft {

/// The labels of `tokens`, which are `turn` as its template wrote it. A token that has any of an
/// untrained stretch's text, other than white space at its ends, is not trained. Throws InputError
/// if such a stretch cannot be found.
std::vector<TokenId> labels_of(const ChatMessage& turn, std::span<const TokenId> tokens,
                               const Tokenizer& tokenizer);

}  // namespace graft
