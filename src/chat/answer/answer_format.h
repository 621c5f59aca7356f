#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/chat_format.h"
#include "grammar/grammar.h"

namespace graft {

/// A piece of an assistant's answer.
struct AnswerPiece {
  enum class Kind : std::uint8_t { Reasoning, Content, ToolCall };

  Kind kind = Kind::Content;
  /// For a call, which comes whole: its arguments, as the text of a JSON object.
  std::string text;
  std::string function;
};

/// Splits one answer's text, as AnswerStream gives it, into pieces. However the text is cut, those
/// of each kind add up to the same.
class AnswerParser {
 public:
  virtual ~AnswerParser() = default;

  virtual std::vector<AnswerPiece> push(std::string_view text) = 0;
  /// What was held back. A call that is malformed or unfinished is content.
  virtual std::vector<AnswerPiece> finish() = 0;
};

/// How the answers to one chat request are held to a form, and read.
class AnswerFormat {
 public:
  /// Reads `tools`, `tool_choice`, `parallel_tool_calls` and `response_format` of OpenAI's
  /// `request`, whose conversation gave `prompt`. Throws InputError, naming the parameter, for what
  /// is malformed or cannot be honoured with this template.
  AnswerFormat(const Json& request, const ChatFormat& chat, std::span<const TokenId> prompt);

  /// Empty if any answer will do.
  const std::optional<Grammar>& grammar() const;

  std::unique_ptr<AnswerParser> make_parser() const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace graft
