#pragma once

#include <optional>
#include <span>
#include <string>

#include "tokenizer/tokenizer.h"

namespace graft {

/// The tokens of the harmony format. An assistant's turn there is several messages, each after a
/// header that names its channel: "analysis" for reasoning.
struct ChannelTokens {
  /// Ends a header, and ends a message that another follows.
  TokenId message = 0;
  TokenId end = 0;

  /// Empty unless both the template and the tokenizer know them.
  static std::optional<ChannelTokens> find(std::string_view chat_template,
                                           const Tokenizer& tokenizer);
};

/// Turns generated ids into text as they come, without special tokens other than the tags of
/// reasoning and tool calls. Reasoning is put in <think> tags, however the model marks it. With
/// `channels`, headers are left out but for a tool's name.
class AnswerStream {
 public:
  /// `context` is as for StreamDecoder.
  AnswerStream(const Tokenizer& tokenizer, std::optional<ChannelTokens> channels,
               std::span<const TokenId> context = {});

  std::string push(TokenId id);
  std::string finish();

 private:
  std::string push_with_tags(TokenId id);
  std::string end_header();

  Tokenizer tokenizer_;
  StreamDecoder decoder_;
  std::optional<ChannelTokens> channels_;
  /// What has come of a header that has not ended.
  std::optional<std::string> header_;
  bool reasons_ = false;
};

}  // namespace graft
