#include "tokenizer/gguf/token_list.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "base/json.h"
#include "platform/error.h"
#include "tokenizer/tokenizer_files.h"

namespace graft {
namespace {

constexpr float kAddedScore = -1000;
constexpr float kPaddingScore = -10000;

Piece padding(std::size_t id) { return {padding_text(id), kPaddingScore, PieceType::Unused}; }

bool looks_special(std::string_view text) {
  const auto is_within = [&](std::string_view open, std::string_view close) {
    return text.starts_with(open) && text.ends_with(close);
  };
  return text == "<pad>" || text == "<mask>" || text == "<2mass>" || text == "[@BOS@]" ||
         is_within("<|", "|>") || is_within("<｜", "｜>") || is_within("<unused", ">");
}

// llama.cpp looks for user-defined tokens before it replaces spaces.
Piece added_piece(std::string_view text, bool is_special) {
  if (is_special || looks_special(text))
    return {std::string(text), kAddedScore, PieceType::Control};
  return {replace_all(text, kSpaceMark, " "), kAddedScore, PieceType::UserDefined};
}

bool is_byte_token(std::string_view text) {
  return text.size() == 6 && text.starts_with("<0x") && text.ends_with('>') &&
         std::isxdigit(text[3] & 0xFF) != 0 && std::isxdigit(text[4] & 0xFF) != 0;
}

void check_fits(const JsonVocabulary& vocabulary, std::int64_t size) {
  if (vocabulary.tokenizer.size() <= size) return;
  fail_input(
      "{}: the tokenizer has {} tokens but the model only {}, and llama.cpp needs a row of the "
      "embedding for each; remove '{:.80}' and any later added tokens",
      vocabulary.source, vocabulary.tokenizer.size(), size,
      vocabulary.tokenizer.token(static_cast<TokenId>(size)));
}

}  // namespace

std::vector<Piece> list_pieces(const Path& folder, std::vector<Piece> pieces, std::int64_t size,
                               const Json* json_tokens) {
  while (std::ssize(pieces) < size) pieces.push_back(padding(pieces.size()));
  pieces.resize(size);
  // The converter does not ask SentencePiece which pieces are user-defined.
  for (Piece& piece : pieces) {
    if (piece.type == PieceType::UserDefined) piece.type = PieceType::Normal;
  }
  const auto put = [&](const Json& id, Piece piece) {
    const auto place = id.get<double>();
    if (place >= 0 && place < static_cast<double>(size)) {
      pieces[static_cast<std::size_t>(place)] = std::move(piece);
    }
  };
  const auto declared = [&](const Json& token) -> Piece {
    const auto text = token.at("content").get<std::string>();
    const Json* flag = member(token, "special");
    const bool is_special = flag != nullptr && flag->get<bool>();
    if (json_tokens == nullptr) return added_piece(text, is_special);
    return {text, kAddedScore, is_special ? PieceType::Control : PieceType::UserDefined};
  };
  reading(folder / kAddedTokensFile, [&](const Json& file) {
    for (const auto& [text, id] : file.items())
      put(id, {text, kAddedScore, PieceType::UserDefined});
  });
  reading(folder / kConfigFile, [&](const Json& config) {
    const Json* tokens = member(config, "added_tokens_decoder");
    if (tokens == nullptr) return;
    for (const auto& [id, token] : tokens->items()) {
      put(parse_json(id, (folder / kConfigFile).string() + ": a token's id"), declared(token));
    }
  });
  if (json_tokens == nullptr) return pieces;
  for (const Json& token : *json_tokens) {
    if (const Json* id = member(token, "id"); id && id->is_number()) put(*id, declared(token));
  }
  return pieces;
}

std::vector<Piece> list_as_pieces(const JsonVocabulary& vocabulary, std::int64_t size) {
  check_fits(vocabulary, size);
  std::vector<Piece> pieces;
  for (TokenId id = 0; id < vocabulary.tokenizer.size(); ++id) {
    const std::string text(vocabulary.tokenizer.token(id));
    if (text.empty()) fail_input("{}: no token has the id {}", vocabulary.source, id);
    const bool is_own = id < vocabulary.model_size;
    PieceType type = is_own ? PieceType::Normal : PieceType::UserDefined;
    if (vocabulary.named.contains(text)) type = PieceType::Control;
    if (is_own && is_byte_token(text)) type = PieceType::Byte;
    pieces.push_back({text, kAddedScore, type});
  }
  return pieces;
}

std::vector<Piece> list_merged_tokens(const JsonVocabulary& vocabulary, std::int64_t size) {
  check_fits(vocabulary, size);
  const Tokenizer& tokenizer = vocabulary.tokenizer;
  std::vector<Piece> pieces;
  for (TokenId id = 0; id < size; ++id) {
    std::string text(tokenizer.token(id));
    const auto added = vocabulary.added.find(id);
    if (added == vocabulary.added.end()) {
      pieces.push_back(text.empty() ? padding(id) : Piece{std::move(text)});
      continue;
    }
    if (!added->second.normalized) text = tokenizer.decode(tokenizer.encode(text), false);
    pieces.push_back(added_piece(text, added->second.special));
  }
  return pieces;
}

}  // namespace graft
