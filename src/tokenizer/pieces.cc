#include "tokenizer/pieces.h"

#include "base/utf8.h"
#include "platform/error.h"
#include "tokenizer/pipeline/vocabulary.h"

namespace graft {
namespace {

// Trying each cut of a piece takes the square of its length.
constexpr std::size_t kMaxSquaredBytes = std::size_t{1} << 28;

Vocabulary index_of(std::span<const Piece> pieces, std::string_view source) {
  try {
    return Vocabulary(texts_of(pieces));
  } catch (const InputError& error) {
    fail_input("{}: {}", source, error.what());
  }
}

}  // namespace

std::string padding_text(std::size_t id) { return fmt::format("[PAD{}]", id); }

std::vector<PieceMerge> find_merges(std::span<const Piece> pieces,
                                    FunctionRef<bool(const Piece&)> usable,
                                    std::string_view source) {
  std::size_t work = 0;
  for (const Piece& piece : pieces) {
    work += piece.text.size() * piece.text.size();
    if (work > kMaxSquaredBytes) {
      fail_input("{}: the tokens are too long: the squares of their lengths pass the limit of {}",
                 source, kMaxSquaredBytes);
    }
  }
  const Vocabulary vocabulary = index_of(pieces, source);
  const auto is_part = [&](std::string_view text) {
    const TokenId id = vocabulary.find(text);
    return id != kNoToken && usable(pieces[id]);
  };
  std::vector<PieceMerge> merges;
  for (TokenId id = 0; id < vocabulary.size(); ++id) {
    if (!usable(pieces[id])) continue;
    const std::string_view text = pieces[id].text;
    for (std::uint32_t cut = 1; cut < text.size(); ++cut) {
      if (utf8::is_continuation(text[cut])) continue;
      if (is_part(text.substr(cut)) && is_part(text.substr(0, cut))) merges.push_back({id, cut});
    }
    if (merges.size() > kMaxMerges) {
      fail_input("{}: the tokens make more merges than the limit of {}", source, kMaxMerges);
    }
  }
  return merges;
}

std::vector<std::pair<std::string, std::string>> spell_merges(std::span<const Piece> pieces,
                                                              std::span<const PieceMerge> merges) {
  std::vector<std::pair<std::string, std::string>> pairs;
  pairs.reserve(merges.size());
  for (const auto [id, left_bytes] : merges) {
    const std::string& text = pieces[id].text;
    pairs.emplace_back(text.substr(0, left_bytes), text.substr(left_bytes));
  }
  return pairs;
}

std::vector<std::string> texts_of(std::span<const Piece> pieces) {
  std::vector<std::string> texts;
  texts.reserve(pieces.size());
  for (const Piece& piece : pieces) texts.push_back(piece.text);
  return texts;
}

}  // namespace graft
