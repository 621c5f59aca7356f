#include "grammar/constraint.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/token.h"
#include "base/utf8.h"
#include "grammar/matcher.h"
#include "platform/error.h"

namespace graft {
namespace {

using grammar::Matcher;

constexpr std::uint32_t kMaxPlainLength = 32;
constexpr std::size_t kMaxCachedMasks = 64;

/// A bit for each token.
class TokenSet {
 public:
  explicit TokenSet(std::size_t tokens) : words_((tokens + kWordBits - 1) / kWordBits) {}

  void insert(std::size_t token) { words_[token / kWordBits] |= bit(token); }
  void erase(std::size_t token) { words_[token / kWordBits] &= ~bit(token); }

  bool has_any_below(std::size_t end) const {
    const auto word = std::ranges::find_if(words_, [](std::uint64_t bits) { return bits != 0; });
    return word != words_.end() &&
           (word - words_.begin()) * kWordBits + std::countr_zero(*word) < end;
  }

  /// Sets the logit of each token that is not in the set to minus infinity.
  void mask(std::span<float> logits) const {
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    const std::size_t whole_words = std::min(words_.size(), logits.size() / kWordBits);
    for (std::size_t i = 0; i < whole_words; ++i) {
      float* const group = &logits[i * kWordBits];
      if (words_[i] == 0) {
        std::fill_n(group, kWordBits, kNever);
        continue;
      }
      for (std::uint64_t absent = ~words_[i]; absent != 0; absent &= absent - 1) {
        group[std::countr_zero(absent)] = kNever;
      }
    }
    for (std::size_t token = whole_words * kWordBits; token < logits.size(); ++token) {
      const std::size_t word = token / kWordBits;
      if (word >= words_.size() || (words_[word] & bit(token)) == 0) logits[token] = kNever;
    }
  }

 private:
  static constexpr std::size_t kWordBits = 64;
  static std::uint64_t bit(std::size_t token) { return std::uint64_t{1} << token % kWordBits; }

  std::vector<std::uint64_t> words_;
};

/// Tokens by their bytes, laid out so that a walk reads memory in order and skips whole branches.
class TokenTrie {
 public:
  TokenTrie() = default;

  /// `bytes` is indexed by id, and is not empty for any of `tokens`.
  TokenTrie(std::vector<TokenId> tokens, std::span<const std::string> bytes)
      : nodes_(1), tokens_(std::move(tokens)) {
    std::ranges::sort(tokens_, [&](TokenId a, TokenId b) { return bytes[a] < bytes[b]; });
    // The nodes of the previous token, without the root.
    std::vector<std::size_t> path;
    const auto leave_to = [&](std::size_t depth) {
      for (; path.size() > depth; path.pop_back()) nodes_[path.back()].after = nodes_.size();
    };
    std::string_view previous;
    for (const TokenId token : tokens_) {
      const std::string_view text = bytes[token];
      leave_to(std::ranges::mismatch(text, previous).in1 - text.begin());
      for (const char byte : text.substr(path.size())) {
        path.push_back(nodes_.size());
        nodes_.push_back({.tokens_end = nodes_.back().tokens_end,
                          .depth = static_cast<std::uint32_t>(path.size()),
                          .byte = static_cast<std::uint8_t>(byte)});
      }
      ++nodes_.back().tokens_end;
      longest_ = std::max(longest_, text.size());
      previous = text;
    }
    leave_to(0);
  }

  /// Inserts each token that `matcher` can read next.
  void collect(Matcher& matcher, TokenSet& allowed) const {
    std::vector<Matcher::State> state_at_depth(longest_ + 1, matcher.current());
    for (std::size_t i = 1; i < nodes_.size();) {
      const Node& node = nodes_[i];
      const Matcher::State state = matcher.next(state_at_depth[node.depth - 1], node.byte);
      if (state == Matcher::kDead) {
        i = node.after;
        continue;
      }
      state_at_depth[node.depth] = state;
      for (std::size_t at = nodes_[i - 1].tokens_end; at < node.tokens_end; ++at) {
        allowed.insert(tokens_[at]);
      }
      ++i;
    }
  }

 private:
  struct Node {
    /// The first node that is not below this one.
    std::uint32_t after = 0;
    /// Where the tokens that end here end in `tokens_`. They begin where the previous node's end.
    std::uint32_t tokens_end = 0;
    std::uint32_t depth = 0;
    std::uint8_t byte = 0;
  };

  /// In preorder, from the root.
  std::vector<Node> nodes_;
  std::vector<TokenId> tokens_;
  std::size_t longest_ = 0;
};

// A plain token is a few whole characters that stand for themselves in a JSON string. Nearly all
// tokens are, so in a free string only the others need to be tried.
std::optional<std::size_t> plain_length(std::string_view bytes) {
  const auto needs_escape = [](unsigned char byte) {
    return byte < ' ' || byte == '"' || byte == '\\';
  };
  if (!utf8::is_valid(bytes) || std::ranges::any_of(bytes, needs_escape)) return std::nullopt;
  const std::size_t length = bytes.size() - std::ranges::count_if(bytes, utf8::is_continuation);
  return length <= kMaxPlainLength ? std::optional(length) : std::nullopt;
}

}  // namespace

struct TokenIndex::Parts {
  explicit Parts(const Tokenizer& tokenizer)
      : bytes(tokenizer.size()), plain_up_to(kMaxPlainLength + 1, TokenSet(bytes.size())) {
    std::vector<TokenId> all_ids;
    std::vector<TokenId> other_ids;
    for (TokenId id = 0; id < tokenizer.size(); ++id) {
      if (!tokenizer.is_special(id)) bytes[id] = tokenizer.token_bytes(id);
      if (bytes[id].empty()) continue;
      all_ids.push_back(id);
      if (const auto length = plain_length(bytes[id])) {
        for (TokenSet& set : std::span(plain_up_to).subspan(*length)) set.insert(id);
      } else {
        other_ids.push_back(id);
      }
    }
    all = TokenTrie(std::move(all_ids), bytes);
    not_plain = TokenTrie(std::move(other_ids), bytes);
  }

  /// Empty for special tokens.
  std::vector<std::string> bytes;
  /// By the most characters that they may have.
  std::vector<TokenSet> plain_up_to;
  TokenTrie all;
  TokenTrie not_plain;
};

TokenIndex::TokenIndex(const Tokenizer& tokenizer)
    : parts_(std::make_shared<const Parts>(tokenizer)) {}

class Constraint::State {
 public:
  State(Grammar grammar, TokenIndex tokens, std::span<const TokenId> end_tokens)
      : grammar_(std::move(grammar)),
        tokens_(std::move(tokens)),
        end_tokens_(end_tokens.begin(), end_tokens.end()),
        matcher_(grammar_.root()) {}

  void mask(std::span<float> logits) {
    const TokenSet& allowed = allowed_text();
    std::vector<std::pair<TokenId, float>> kept;
    for (const TokenId id : end_tokens_) {
      if (matcher_.is_complete(matcher_.current()) && id >= 0 && id < std::ssize(logits)) {
        kept.emplace_back(id, logits[id]);
      }
    }
    if (kept.empty() && !allowed.has_any_below(logits.size())) {
      fail_input("the model has no token that continues the answer in the required form");
    }
    allowed.mask(logits);
    for (const auto& [id, logit] : kept) logits[id] = logit;
  }

  void accept(TokenId token) {
    if (std::ranges::find(end_tokens_, token) != end_tokens_.end()) return;
    ensure(has_text(token), "a token that the mask allowed");
    const std::size_t generation = matcher_.generation();
    matcher_.advance(tokens_.parts_->bytes[token]);
    if (matcher_.generation() != generation) masks_.clear();
    ensure(matcher_.current() != Matcher::kDead, "a token that the mask allowed");
  }

  /// The tokens other than end tokens that may come next.
  const TokenSet& allowed_text() {
    if (const auto found = masks_.find(matcher_.current()); found != masks_.end()) {
      return found->second;
    }
    const TokenIndex::Parts& index = *tokens_.parts_;
    const auto room = matcher_.free_room(matcher_.current(), kMaxPlainLength);
    TokenSet allowed = index.plain_up_to[room.value_or(0)];
    (room ? index.not_plain : index.all).collect(matcher_, allowed);
    for (const TokenId id : end_tokens_) {
      if (has_text(id)) allowed.erase(id);
    }
    if (masks_.size() == kMaxCachedMasks) masks_.clear();
    return masks_.emplace(matcher_.current(), std::move(allowed)).first->second;
  }

 private:
  bool has_text(TokenId id) const {
    const std::vector<std::string>& bytes = tokens_.parts_->bytes;
    return id >= 0 && id < std::ssize(bytes) && !bytes[id].empty();
  }

  Grammar grammar_;
  TokenIndex tokens_;
  std::vector<TokenId> end_tokens_;
  Matcher matcher_;
  std::unordered_map<Matcher::State, TokenSet> masks_;
};

Constraint::Constraint(const Grammar& grammar, const TokenIndex& tokens,
                       std::span<const TokenId> end_tokens)
    : state_(std::make_unique<State>(grammar, tokens, end_tokens)) {
  // The first mask may walk the whole vocabulary, and this is not yet the decoding thread.
  state_->allowed_text();
}

Constraint::Constraint(Constraint&& other) noexcept = default;
Constraint& Constraint::operator=(Constraint&& other) noexcept = default;
Constraint::~Constraint() = default;

void Constraint::mask(std::span<float> logits) { state_->mask(logits); }

void Constraint::accept(TokenId token) { state_->accept(token); }

}  // namespace graft
