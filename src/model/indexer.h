#pragma once

#include "model/block.h"

namespace graft {

/// The keys that each token may attend to, given the mixer's input `x`. Empty if that is all of
/// them. No gradient flows through the choice, which lasts until the backward pass.
KeySelection select_keys(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                         const Matrix& x);

}  // namespace graft
