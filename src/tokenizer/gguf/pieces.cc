#include "tokenizer/gguf/pieces.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "base/utf8.h"
#include "platform/error.h"
#include "tokenizer/gguf/keys.h"
#include "tokenizer/tokenizer_description.h"

namespace graft {
namespace {

namespace keys = gguf_keys;

std::vector<double> read_scores(const Gguf& file) {
  if (!file.has(keys::kScores)) return {};
  if (!file.metadata().find(keys::kScores)->second.integers.empty()) {
    const std::span<const std::int64_t> whole = file.integers(keys::kScores);
    return {whole.begin(), whole.end()};
  }
  const std::span<const double> scores = file.reals(keys::kScores);
  return {scores.begin(), scores.end()};
}

bool is_run_of(std::string_view unit, std::string_view text) {
  return text.starts_with(unit) && replace_all(text, unit, "").empty();
}

// Without a tokenizer.model the converter gives all pieces one score, and only their order is left.
// That is the order of merging, but for the runs of spaces in vocabularies that descend from
// Llama's, which come first and are merged last.
void score_by_place(std::vector<Piece>& pieces) {
  const auto last_byte = std::ranges::find(pieces, "<0xFF>", &Piece::text);
  const bool has_late_spaces =
      pieces.size() >= 32000 && pieces.end() - last_byte > 1 && last_byte[1].text == "▁▁";
  for (std::size_t id = 0; id < pieces.size(); ++id) {
    if (pieces[id].type != PieceType::Normal) continue;
    const bool is_late = has_late_spaces && is_run_of(kSpaceMark, pieces[id].text);
    pieces[id].score = is_late ? -1e9F : -static_cast<float>(id);
  }
}

// Real scores fall as the ids rise. Converters that have none write one value, or the ids.
bool has_real_scores(std::span<const Piece> pieces) {
  float before = -std::numeric_limits<float>::infinity();
  for (const Piece& piece : pieces) {
    if (piece.type == PieceType::Normal && piece.score < std::exchange(before, piece.score))
      return true;
  }
  return false;
}

}  // namespace

bool is_padding(std::string_view token, std::size_t id) {
  return token.empty() || (token.starts_with("[PAD") && token == padding_text(id));
}

std::vector<Piece> read_pieces(const Gguf& file) {
  const std::span<const std::string> tokens = file.texts(keys::kTokens);
  if (tokens.empty() || tokens.size() > kMaxTokens) {
    file.refuse(keys::kTokens, fmt::format("but must hold from 1 to {} tokens", kMaxTokens));
  }
  const std::span<const std::int64_t> types = file.integers(keys::kTypes);
  const std::vector<double> scores = read_scores(file);
  for (const auto& [key, size] :
       {std::pair(keys::kTypes, types.size()), std::pair(keys::kScores, scores.size())}) {
    if (file.has(key) && size != tokens.size()) {
      fail_input("{}: '{}' has {} values for {} tokens; convert the model again", file.source(),
                 key, size, tokens.size());
    }
  }
  std::vector<Piece> pieces(tokens.size());
  for (std::size_t id = 0; id < tokens.size(); ++id) {
    const auto refuse = [&](std::string_view fault) {
      fail_input("{}: token {} {}; convert the model again", file.source(), id, fault);
    };
    const std::int64_t type = types.empty() ? 1 : types[id];
    const double score = scores.empty() ? 0 : scores[id];
    if (!utf8::is_valid(tokens[id])) refuse("is not UTF-8");
    if (type < 0 || type > 6) refuse(fmt::format("has the unknown type {}", type));
    if (std::isnan(score)) refuse("has a score that is not a number");
    // Type 0 is "undefined". Older converters gave padding other types than Unused.
    if (is_padding(tokens[id], id)) {
      pieces[id] = {.text = padding_text(id), .type = PieceType::Unused};
    } else {
      pieces[id] = {tokens[id], static_cast<float>(std::clamp(score, -1e38, 1e38)),
                    type == 0 ? PieceType::Normal : static_cast<PieceType>(type)};
    }
  }
  return pieces;
}

void restore_space_runs(std::vector<Piece>& pieces) {
  std::set<std::string> taken;
  for (const Piece& piece : pieces) {
    if (is_run_of(kSpaceMark, piece.text)) taken.insert(piece.text);
  }
  for (Piece& piece : pieces) {
    if (piece.type != PieceType::UserDefined || !is_run_of(" ", piece.text)) continue;
    std::string marks = replace_all(piece.text, " ", kSpaceMark);
    if (taken.contains(marks)) continue;
    piece.text = std::move(marks);
    piece.score = std::numeric_limits<float>::max();
  }
}

// Among equal scores, longer parts go first: a run grows from its left, as in SentencePiece.
MergeTexts merges_by_score(std::vector<Piece>& pieces, std::string_view source) {
  if (!has_real_scores(pieces)) score_by_place(pieces);
  const auto usable = [](const Piece& piece) {
    return piece.type == PieceType::Normal ||
           (piece.type == PieceType::UserDefined && is_run_of(kSpaceMark, piece.text));
  };
  std::vector<PieceMerge> merges = find_merges(pieces, usable, source);
  std::stable_sort(merges.begin(), merges.end(), [&](PieceMerge a, PieceMerge b) {
    const Piece& first = pieces[a.piece];
    const Piece& second = pieces[b.piece];
    if (first.score != second.score) return first.score > second.score;
    if (a.left_bytes != b.left_bytes) return a.left_bytes > b.left_bytes;
    return first.text.size() > second.text.size();
  });
  return spell_merges(pieces, merges);
}

MergeTexts read_merges(const Gguf& file) {
  const std::span<const std::string> texts = file.texts(keys::kMerges);
  if (texts.empty() || texts.size() > kMaxMerges) {
    file.refuse(keys::kMerges, fmt::format("but must hold from 1 to {} merges", kMaxMerges));
  }
  MergeTexts merges;
  merges.reserve(texts.size());
  for (const std::string& text : texts) {
    const std::size_t space = text.find(' ', 1);
    if (space == std::string::npos || !utf8::is_valid(text)) {
      fail_input("{}: merge {} is not two tokens in UTF-8 with a space between them", file.source(),
                 merges.size());
    }
    merges.emplace_back(text.substr(0, space), text.substr(space + 1));
  }
  return merges;
}

}  // namespace graft
