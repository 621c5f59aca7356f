#include "chat/token_masks.h"

#include <algorithm>
#include <string>

#include "base/strings.h"
#include "chat/chat_messages.h"
#include "platform/error.h"

namespace graft {
namespace {

/// The tokens' text, with a flag for each byte that is not trained.
class MaskedText {
 public:
  explicit MaskedText(std::string text) : text_(std::move(text)), masked_(text_.size()) {}

  /// Finds `stretch` of the passage's text after what was found before, and masks its share.
  bool mask(const Passage& passage, std::string_view stretch) {
    if (stretch.empty()) return true;
    const std::size_t at = find(stretch);
    if (at == std::string::npos) return false;
    const std::string_view whole = passage.text;
    const std::size_t first = stretch.data() - whole.data();
    for (const TextRange range : passage.untrained) {
      const std::size_t begin = std::clamp(range.begin, first, first + stretch.size());
      const std::size_t end = std::clamp(range.end, first, first + stretch.size());
      const std::string_view part = trim_space(whole.substr(begin, end - begin));
      if (part.empty()) continue;
      const auto offset = static_cast<std::ptrdiff_t>(at + (part.data() - stretch.data()));
      std::fill_n(masked_.begin() + offset, part.size(), true);
    }
    found_until_ = at + stretch.size();
    return true;
  }

  bool masks_any(std::size_t begin, std::size_t end) const {
    for (std::size_t byte = begin; byte < end; ++byte) {
      if (masked_[byte]) return true;
    }
    return false;
  }

 private:
  // The template's own tags hold short words too, as <think> does.
  std::size_t find(std::string_view stretch) const {
    constexpr std::size_t kLongestTag = 16;
    std::size_t at = find_text(text_, stretch, found_until_);
    while (at != std::string::npos && stretch.size() < kLongestTag) {
      const std::size_t near = at - std::min(at - found_until_, kLongestTag);
      const std::string_view before = std::string_view(text_).substr(near, at - near);
      const std::size_t edge = before.find_last_of("<> \n");
      if (edge == std::string::npos || before[edge] != '<') break;
      at = find_text(text_, stretch, at + 1);
    }
    return at;
  }

  std::string text_;
  std::vector<bool> masked_;
  std::size_t found_until_ = 0;
};

}  // namespace

std::vector<TokenId> labels_of(const ChatMessage& turn, std::span<const TokenId> tokens,
                               const Tokenizer& tokenizer) {
  std::vector<TokenId> labels(tokens.begin(), tokens.end());
  if (tokens.empty() || (turn.content.untrained.empty() && turn.reasoning.untrained.empty())) {
    return labels;
  }
  std::string bytes;
  std::vector<std::size_t> starts = {0};
  for (const TokenId token : tokens)
    starts.push_back((bytes += tokenizer.token_bytes(token)).size());
  MaskedText text(std::move(bytes));
  const auto mask = [&](const Passage& passage) {
    const Reasoned parts = split_reasoning(passage.text);
    return text.mask(passage, trim_space(passage.text)) ||
           (text.mask(passage, parts.reasoning) && text.mask(passage, parts.answer)) ||
           passage.untrained.empty();
  };
  if (!mask(turn.reasoning) || !mask(turn.content)) {
    fail_input(
        "message {}: the chat template or the tokenizer changes its text, so a mask on part of it "
        "cannot be placed; mask the whole turn",
        turn.number);
  }
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (text.masks_any(starts[i], starts[i + 1])) labels[i] = kNoLabel;
  }
  return labels;
}

}  // namespace graft
