#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/function_ref.h"
#include "base/strings.h"
#include "base/token.h"

namespace graft {

/// Of a vocabulary in a GGUF file or a tokenizer.model.
inline constexpr std::size_t kMaxTokens = std::size_t{1} << 20;
inline constexpr std::size_t kMaxMerges = std::size_t{1} << 22;

/// U+2581, which stands for a space in a piece.
inline constexpr std::string_view kSpaceMark = "▁";

/// Numbered as in both SentencePiece and GGUF.
enum class PieceType : std::uint8_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

struct Piece {
  std::string text;
  float score = 0;
  PieceType type = PieceType::Normal;
};

/// Whether text that spells such a piece is cut out before merging.
constexpr bool is_added(PieceType type) {
  return type == PieceType::Unknown || type == PieceType::Control || type == PieceType::UserDefined;
}

/// The converter's text for an id without a token.
std::string padding_text(std::size_t id);

/// One way to join a piece from two others.
struct PieceMerge {
  TokenId piece = 0;
  std::uint32_t left_bytes = 0;
};

/// SentencePiece keeps no merges: it joins any two pieces that make a third. These are all such
/// joins among the `usable` pieces, by id and then the shorter left part first. Throws InputError,
/// beginning with `source`, for a piece that occurs twice and at a limit.
std::vector<PieceMerge> find_merges(std::span<const Piece> pieces,
                                    FunctionRef<bool(const Piece&)> usable,
                                    std::string_view source);

std::vector<std::pair<std::string, std::string>> spell_merges(std::span<const Piece> pieces,
                                                              std::span<const PieceMerge> merges);

std::vector<std::string> texts_of(std::span<const Piece> pieces);

}  // namespace graft
