#include "chat/answer_stream.h"

#include <utility>

#include "chat/answer/answer_habits.h"
#include "chat/chat_messages.h"

namespace graft {
namespace {

// Anything longer is a model that does not keep to the format, and is shown as it is.
constexpr std::size_t kMaxHeaderBytes = 256;

// Some tokenizers mark these special, but an answer cannot be read without them.
std::string_view special_tag(const Tokenizer& tokenizer, TokenId id) {
  if (!tokenizer.is_special(id)) return "";
  for (const std::string_view tag : {kBeginReasoning, kEndReasoning, kBeginCall, kEndCall}) {
    if (tokenizer.token(id) == tag) return tag;
  }
  return "";
}

}  // namespace

std::optional<ChannelTokens> ChannelTokens::find(std::string_view chat_template,
                                                 const Tokenizer& tokenizer) {
  const std::optional<TokenId> message = tokenizer.find("<|message|>");
  const std::optional<TokenId> end = tokenizer.find("<|end|>");
  const bool used = chat_template.find("<|channel|>analysis") != std::string_view::npos;
  if (!used || !message || !end) return std::nullopt;
  return ChannelTokens{*message, *end};
}

AnswerStream::AnswerStream(const Tokenizer& tokenizer, std::optional<ChannelTokens> channels,
                           std::span<const TokenId> context)
    : tokenizer_(tokenizer), decoder_(tokenizer, true, context), channels_(channels) {
  // The generation prompt ends inside the first header.
  if (channels_) header_.emplace();
}

std::string AnswerStream::push(TokenId id) {
  if (!channels_) return push_with_tags(id);
  if (id == channels_->message && header_) return end_header();
  if (id == channels_->end) {
    std::string text = std::exchange(header_, "").value_or("");
    if (std::exchange(reasons_, false)) text += kEndReasoning;
    return text;
  }
  if (!header_) return decoder_.push(id);
  // The space keeps apart the words on the two sides of a special token.
  const std::string piece = decoder_.push(id);
  *header_ += piece.empty() && !header_->empty() ? " " : piece;
  return header_->size() > kMaxHeaderBytes ? *std::exchange(header_, std::nullopt) : "";
}

std::string AnswerStream::push_with_tags(TokenId id) {
  const std::string_view token = tokenizer_.token(id);
  if (token == kBeginThought || token == kEndThought) {
    header_.reset();
    if (token == kBeginThought) header_.emplace();
    return std::string(token == kBeginThought ? kBeginReasoning : kEndReasoning);
  }
  std::string text = decoder_.push(id).append(special_tag(tokenizer_, id));
  if (!header_) return text;
  constexpr std::string_view kHeader = "thought\n";
  if (kHeader.starts_with(*header_ += text) && *header_ != kHeader) return "";
  text = *std::exchange(header_, std::nullopt);
  return text.starts_with(kHeader) ? text.substr(kHeader.size()) : text;
}

std::string AnswerStream::end_header() {
  const std::string header = *std::exchange(header_, std::nullopt);
  if (const std::size_t recipient = header.find("to="); recipient != std::string::npos) {
    return header.substr(recipient, header.find(' ', recipient) - recipient) + " ";
  }
  reasons_ = header.find("analysis") != std::string::npos;
  return std::string(reasons_ ? kBeginReasoning : "");
}

std::string AnswerStream::finish() {
  return std::exchange(header_, std::nullopt).value_or("") + decoder_.finish();
}

}  // namespace graft
