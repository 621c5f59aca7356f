#pragma once

#include "families/config.h"
#include "families/model_spec.h"

// Qwen4's hashed n-gram embeddings, which its configs call PLE.
namespace graft {

inline constexpr Index kMaxNgramLength = 8;
inline constexpr Index kMaxNgramHeads = 64;

/// transformers' defaults.
inline constexpr Index kUsualNgramSeed = 1234;
inline constexpr Index kUsualTableMultiple = 128;

/// Not transformers' key: the multipliers themselves, for a file that does not tell their seed.
inline constexpr std::string_view kNgramMultipliersKey = "ple_layer_multipliers";

/// Each hash of each block has the next prime as its number of rows.
Index next_prime(Index after);

/// Odd numbers from SplitMix64, small enough that a token's product fits 63 bits.
std::vector<std::int64_t> seeded_multipliers(std::uint64_t seed, Index length, Index vocabulary);

/// Gives n-grams to the blocks that `ple_layer_ids` names.
void add_ngrams(const Config& config, ModelSpec& spec);

}  // namespace graft
