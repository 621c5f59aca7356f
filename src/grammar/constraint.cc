#include "grammar/constraint.h"

#include <algorithm>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/utf8.h"
#include "grammar/matcher.h"
#include "grammar/token_trie.h"
#include "platform/error.h"

namespace graft {
namespace {

using grammar::Matcher;
using grammar::TokenSet;
using grammar::TokenTrie;

constexpr std::uint32_t kMaxPlainLength = 32;
constexpr std::size_t kMaxCachedMasks = 64;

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
