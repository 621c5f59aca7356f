#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "chat/answer/answer_format.h"
#include "chat/answer/answer_habits.h"
#include "chat/answer/answer_request.h"

namespace graft {

/// Follows one text that may be a tool call, a byte at a time, and never looks back far.
class CallReader {
 public:
  enum class Step : std::uint8_t { More, Done, Wrong };

  virtual ~CallReader() = default;

  /// `text` is that of the step before, and one more byte.
  virtual Step step(std::string_view text) = 0;

  /// After Done. Empty if `text` is no valid call of one of `functions`.
  virtual std::optional<AnswerPiece> call(std::string_view text,
                                          const OfferedFunctions& functions) const = 0;
};

std::unique_ptr<CallReader> make_call_reader(CallSyntax syntax);

constexpr bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

}  // namespace graft
