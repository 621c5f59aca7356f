#include "tokenizer/pipeline/bpe.h"

#include <algorithm>
#include <functional>

#include "base/utf8.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kMaxWordBytes = std::size_t{1} << 30;

std::size_t byte_pair(char left, char right) {
  return std::size_t{static_cast<std::uint8_t>(left)} << 8 | static_cast<std::uint8_t>(right);
}

}  // namespace

Bpe::Bpe(BpeSpec spec)
    : vocabulary_(std::move(spec.tokens)),
      merges_(spec.merges.size()),
      fuse_unknown_(spec.fuse_unknown),
      ignore_merges_(spec.ignore_merges),
      merges_whole_(vocabulary_.size()) {
  std::string text;
  for (std::uint32_t rank = 0; rank < spec.merges.size(); ++rank) {
    const auto id_of = [&](std::string_view token) {
      const TokenId id = vocabulary_.find(token);
      if (id == kNoToken) {
        fail_input("merge {} needs the token '{}', which is not in the vocabulary", rank, token);
      }
      return id;
    };
    const auto& [left, right] = spec.merges[rank];
    const TokenId left_id = id_of(left);
    const TokenId right_id = id_of(right);
    merges_.insert(left_id, right_id) = {rank, id_of(text.assign(left).append(right))};
    joins_.set(byte_pair(left.back(), right.front()));
  }
  for (char32_t code = 0; code < characters_.size(); ++code) {
    text.clear();
    utf8::append(code, text);
    characters_[code] = vocabulary_.find(text);
  }
  for (std::size_t byte = 0; byte < fallback_.size(); ++byte) {
    fallback_[byte] =
        spec.byte_fallback ? vocabulary_.find(fmt::format("<0x{:02X}>", byte)) : kNoToken;
  }
  if (spec.unknown) {
    unknown_ = vocabulary_.find(*spec.unknown);
    if (unknown_ == kNoToken) {
      fail_input("the unknown token '{}' is not in the vocabulary", *spec.unknown);
    }
  }
}

void Bpe::encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const {
  if (word.size() > kMaxWordBytes) {
    fail_input("a text has a word longer than the limit of {} bytes", kMaxWordBytes);
  }
  if (ignore_merges_) {
    if (const TokenId id = vocabulary_.find(word); id != kNoToken) return ids.push_back(id);
  }
  // SentencePiece-style models see a whole text as one word. Cutting it where no merge can reach
  // across changes nothing, and leaves parts that are mostly single tokens.
  std::size_t begin = 0;
  for (std::size_t at = 1; at < word.size(); ++at) {
    if (!can_cut(word, at)) continue;
    encode_part(word.substr(begin, at - begin), scratch, ids);
    begin = at;
  }
  encode_part(word.substr(begin), scratch, ids);
}

bool Bpe::can_cut(std::string_view word, std::size_t at) const {
  return !utf8::is_continuation(word[at]) && !joins_[byte_pair(word[at - 1], word[at])] &&
         character_token(word, at) != kNoToken &&
         character_token(word, at - utf8::character_before(word, at).size) != kNoToken;
}

void Bpe::encode_part(std::string_view part, Scratch& scratch, std::vector<TokenId>& ids) const {
  const TokenId whole = vocabulary_.find(part);
  if (whole != kNoToken && merges_whole_[whole].load(std::memory_order_relaxed)) {
    return ids.push_back(whole);
  }
  std::vector<Symbol>& symbols = scratch.symbols;
  spell(part, symbols);
  if (symbols.empty()) return;
  merge(scratch);
  for (std::uint32_t at = 0; at != kNone; at = symbols[at].next) ids.push_back(symbols[at].id);
  if (symbols[0].id == whole && symbols[0].next == kNone) {
    merges_whole_[whole].store(true, std::memory_order_relaxed);
  }
}

TokenId Bpe::character_token(std::string_view text, std::size_t at) const {
  const auto [code, size] = utf8::character_at(text, at);
  return code < characters_.size() ? characters_[code] : vocabulary_.find(text.substr(at, size));
}

void Bpe::spell(std::string_view part, std::vector<Symbol>& symbols) const {
  const auto fallback = [&](char byte) { return fallback_[static_cast<std::uint8_t>(byte)]; };
  // As in `tokenizers`, an unknown token is held back past any byte tokens that follow it.
  bool holds_unknown = false;
  symbols.clear();
  for (std::size_t at = 0; at < part.size();) {
    const std::string_view character = part.substr(at, utf8::character_at(part, at).size);
    if (const TokenId id = character_token(part, at); id != kNoToken) {
      if (std::exchange(holds_unknown, false)) symbols.push_back({unknown_});
      symbols.push_back({id});
    } else if (std::all_of(character.begin(), character.end(),
                           [&](char byte) { return fallback(byte) != kNoToken; })) {
      for (const char byte : character) symbols.push_back({fallback(byte)});
    } else if (unknown_ != kNoToken) {
      if (std::exchange(holds_unknown, true) && !fuse_unknown_) symbols.push_back({unknown_});
    }
    at += character.size();
  }
  if (holds_unknown) symbols.push_back({unknown_});
}

void Bpe::merge(Scratch& scratch) const {
  std::vector<Symbol>& symbols = scratch.symbols;
  std::vector<std::uint64_t>& queue = scratch.queue;
  const auto link = [&](std::uint32_t left, std::uint32_t right) {
    Symbol& symbol = symbols[left];
    symbol.next = right;
    symbol.with_next = {};
    if (right == kNone) return;
    symbols[right].previous = left;
    symbol.with_next = merges_.find(symbol.id, symbols[right].id);
    if (symbol.with_next.rank == kNone) return;
    queue.push_back(std::uint64_t{symbol.with_next.rank} << 32 | left);
    std::push_heap(queue.begin(), queue.end(), std::greater<>());
  };
  for (std::uint32_t at = 1; at < symbols.size(); ++at) link(at - 1, at);
  while (!queue.empty()) {
    std::pop_heap(queue.begin(), queue.end(), std::greater<>());
    const std::uint64_t best = queue.back();
    queue.pop_back();
    const auto at = static_cast<std::uint32_t>(best);
    Symbol& left = symbols[at];
    if (left.with_next.rank != best >> 32) continue;  // Overtaken by a neighbouring merge.
    Symbol& right = symbols[left.next];
    left.id = left.with_next.result;
    right.with_next = {};
    link(at, right.next);
    if (left.previous != kNone) link(left.previous, at);
  }
}

}  // namespace graft
