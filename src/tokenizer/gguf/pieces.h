#pragma once

#include <utility>

#include "formats/gguf.h"
#include "tokenizer/pieces.h"

// A GGUF file's tokens and merges, as they were before the converter.
namespace graft {

using MergeTexts = std::vector<std::pair<std::string, std::string>>;

/// Whether a token only fills a row of the embedding.
bool is_padding(std::string_view token, std::size_t id);

std::vector<Piece> read_pieces(const Gguf& file);

/// The converter respells added runs of U+2581 with spaces, and overwrites their score, which was
/// the highest.
void restore_space_runs(std::vector<Piece>& pieces);

/// For a vocabulary that lists no merges. Pieces that have no scores get them.
MergeTexts merges_by_score(std::vector<Piece>& pieces, std::string_view source);

MergeTexts read_merges(const Gguf& file);

}  // namespace graft
