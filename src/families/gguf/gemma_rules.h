#pragma once

#include "families/gguf/rules.h"

// The rules that the generations of Gemma share.
namespace graft {

/// Gemma 1 and 2: the converter takes RoPE's base for granted, so it is written only where that
/// would be wrong.
extern const GgufRule kUnusualRope;
/// Gemma 3 and 4: a RoPE for each kind of block, and an optional cap on the logits.
extern const GgufRule kTwoRopesAndCap;

/// Which blocks slide is written unless just every `usual`th does not, as llama.cpp assumes.
void write_windows(GgufWriting& out, std::optional<Index> usual);
/// Gives 1 for each block that slides.
std::vector<Index> read_windows(GgufReading& in, Index usual, Index usual_window);

/// GGUF has no key for it. llama.cpp knows the one size that is unusual by its number of blocks.
void read_query_scale(GgufReading& in, Index unusual_blocks);

/// `key` is the same in config.json.
void read_soft_cap(GgufReading& in, std::string_view key, double fallback);

}  // namespace graft
