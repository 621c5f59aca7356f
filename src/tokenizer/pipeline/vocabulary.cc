#include "tokenizer/pipeline/vocabulary.h"

#include <bit>
#include <utility>

#include "base/hash.h"
#include "platform/error.h"

namespace graft {

Vocabulary::Vocabulary(std::vector<std::string> tokens)
    : tokens_(std::move(tokens)), slots_(std::bit_ceil(tokens_.size() * 3 / 2 + 1)) {
  for (TokenId id = 0; id < size(); ++id) {
    if (tokens_[id].empty()) continue;
    const std::uint64_t hash = hash_text(tokens_[id]);
    Slot& slot = slots_[place(tokens_[id], hash)];
    if (slot.id != kNoToken) {
      fail_input("the token '{}' has two ids, {} and {}", tokens_[id], slot.id, id);
    }
    slot = {static_cast<std::uint32_t>(hash >> 32), id};
    ++count_;
  }
}

TokenId Vocabulary::find(std::string_view token) const {
  return slots_[place(token, hash_text(token))].id;
}

std::size_t Vocabulary::place(std::string_view token, std::uint64_t hash) const {
  const std::size_t mask = slots_.size() - 1;
  for (std::size_t at = hash & mask;; at = (at + 1) & mask) {
    const Slot slot = slots_[at];
    if (slot.id == kNoToken || (slot.tag == hash >> 32 && tokens_[slot.id] == token)) return at;
  }
}

}  // namespace graft
