#pragma once

// Trains single rows of the head as an ordinary LoRA pair, which every reader of adapters applies.
// Each column of B selects one token or none, and stays fixed; A's rows are the tokens' updates.
// B's form alone marks such a pair, so it survives every file format.

#include <span>
#include <vector>

#include "adapters/adapter.h"
#include "base/token.h"

namespace graft {

/// A learns at this multiple of the run's rate. A larger B would move the rows as fast, but their
/// gradient would then fill the clipped norm and slow down all other pairs.
inline constexpr double kTokenRowRate = 64;

/// The tokens whose rows `pair` is confined to. Empty for any other pair.
std::vector<TokenId> selected_tokens(const LoraPair& pair, const ModuleSpec& module);

/// Gives these tokens a column each, without changing what the adapter computes. It must have no
/// ordinary pair on the head. Under Adam, the rows move at about `gain` times the run's rate.
void add_token_rows(AdapterData& adapter, const ModelWeights& model,
                    std::span<const TokenId> tokens, double gain);

}  // namespace graft
