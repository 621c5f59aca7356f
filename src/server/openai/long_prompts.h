#pragma once

#include <vector>

#include "base/function_ref.h"
#include "base/json_fwd.h"
#include "base/token.h"
#include "tensor/matrix.h"

namespace graft::server {

using PromptEncoder = FunctionRef<std::vector<TokenId>(const Json&)>;

/// Whether a part of `prompt`, a text or a conversation, already has more than `max_tokens`. The
/// work grows with `max_tokens` and not with the prompt. False promises nothing.
bool is_far_too_long(const Json& prompt, Index max_tokens, PromptEncoder encode);

}  // namespace graft::server
