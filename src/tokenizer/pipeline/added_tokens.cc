#include "tokenizer/pipeline/added_tokens.h"

#include <utf8proc.h>

#include <algorithm>
#include <utility>

#include "base/utf8.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kMaxTokenBytes = 1024;
constexpr std::size_t kMaxTotalBytes = std::size_t{16} << 20;

utf8proc_category_t category(char32_t code) {
  return utf8proc_category(static_cast<utf8proc_int32_t>(code));
}

bool is_space(char32_t code) {
  const utf8proc_category_t kind = category(code);
  return (code >= '\t' && code <= '\r') || code == 0x85 ||
         (kind >= UTF8PROC_CATEGORY_ZS && kind <= UTF8PROC_CATEGORY_ZP);
}

// Unicode's \w: letters, marks, digits and connectors, then the joiners and enclosed letters.
bool is_word(char32_t code) {
  const auto within = [&](char32_t first, char32_t last) { return code >= first && code <= last; };
  const utf8proc_category_t kind = category(code);
  return (kind >= UTF8PROC_CATEGORY_LU && kind <= UTF8PROC_CATEGORY_NL) ||
         kind == UTF8PROC_CATEGORY_PC || within(0x200C, 0x200D) || within(0x24B6, 0x24E9) ||
         within(0x1F130, 0x1F149) || within(0x1F150, 0x1F169) || within(0x1F170, 0x1F189);
}

bool touches_word(std::string_view text, TextRange range) {
  return (range.begin > 0 && is_word(utf8::character_before(text, range.begin).code)) ||
         (range.end < text.size() && is_word(utf8::character_at(text, range.end).code));
}

// `taken` is where the previous token ended.
TextRange with_spaces(const AddedToken& token, std::string_view text, TextRange range,
                      std::size_t taken) {
  if (token.lstrip) range.begin = std::max(range.begin, taken);
  while (token.lstrip && range.begin > taken) {
    const auto [code, size] = utf8::character_before(text, range.begin);
    if (!is_space(code)) break;
    range.begin -= size;
  }
  if (token.rstrip) range.end = std::max(range.end, taken);
  while (token.rstrip && range.end < text.size()) {
    const auto [code, size] = utf8::character_at(text, range.end);
    if (!is_space(code)) break;
    range.end += size;
  }
  return range;
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<Entry> entries)
    : entries_(std::move(entries)), entry_of_node_{-1} {
  std::size_t total = 0;
  for (const auto& [token, id] : entries_) {
    total += token.text.size();
    if (token.text.empty() || token.text.size() > kMaxTokenBytes || total > kMaxTotalBytes) {
      fail_input("added token {} is outside the limits: 1 to {} bytes each, and {} in all", id,
                 kMaxTokenBytes, kMaxTotalBytes);
    }
  }
  children_ = PairMap<std::int32_t>(total);
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const AddedToken& token = entries_[index].token;
    std::int32_t node = 0;
    for (const char byte : token.text) {
      std::int32_t& child = children_.insert(node, static_cast<std::uint8_t>(byte));
      if (child == 0) {
        child = static_cast<std::int32_t>(entry_of_node_.size());
        entry_of_node_.push_back(-1);
      }
      node = child;
    }
    if (entry_of_node_[node] < 0) entry_of_node_[node] = static_cast<std::int32_t>(index);
    first_bytes_.set(static_cast<std::uint8_t>(token.text[0]));
    has_special_ |= token.special;
  }
}

const AddedTokenFinder::Entry* AddedTokenFinder::longest_at(std::string_view text) const {
  const Entry* longest = nullptr;
  std::int32_t node = 0;
  for (const char byte : text) {
    node = children_.find(node, static_cast<std::uint8_t>(byte));
    if (node == 0) break;
    if (entry_of_node_[node] >= 0) longest = &entries_[entry_of_node_[node]];
  }
  return longest;
}

std::vector<AddedTokenFinder::Match> AddedTokenFinder::find(std::string_view text,
                                                            const SpecialFilter& accept) const {
  std::vector<Match> matches;
  if (entries_.empty()) return matches;
  for (std::size_t at = 0; at < text.size();) {
    const Entry* entry =
        first_bytes_[static_cast<std::uint8_t>(text[at])] ? longest_at(text.substr(at)) : nullptr;
    if (entry == nullptr) {
      ++at;
      continue;
    }
    const AddedToken& token = entry->token;
    const TextRange spelling{at, at + token.text.size()};
    at = spelling.end;
    if (token.single_word && touches_word(text, spelling)) continue;
    if (token.special && !accept(spelling)) continue;
    const TextRange range =
        with_spaces(token, text, spelling, matches.empty() ? 0 : matches.back().range.end);
    if (range.begin < range.end) matches.push_back({entry->id, range});
  }
  return matches;
}

}  // namespace graft
