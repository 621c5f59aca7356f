#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chat/answer/answer_plan.h"
#include "chat/answer/call_reader.h"

namespace graft {

/// Adds `text` to the last piece if that is of its kind, and otherwise as a new one.
void add_text(std::vector<AnswerPiece>& pieces, AnswerPiece::Kind kind, std::string_view text);

/// Splits what follows an answer's reasoning into content and tool calls.
class ContentParser {
 public:
  explicit ContentParser(const AnswerPlan& plan) : plan_(plan) {}

  void push(std::string_view text, std::vector<AnswerPiece>& pieces);
  void finish(std::vector<AnswerPiece>& pieces);

 private:
  bool may_call() const;
  void take(char byte, std::vector<AnswerPiece>& pieces);
  void end_call(std::vector<AnswerPiece>& pieces);
  void add_content(std::string_view text, std::vector<AnswerPiece>& pieces);

  const AnswerPlan& plan_;
  /// Set while `candidate_` may become a call.
  std::unique_ptr<CallReader> reader_;
  std::string candidate_;
  /// White space that is dropped if a call follows.
  std::string space_;
  bool has_content_ = false;
  bool has_called_ = false;
  bool follows_call_ = false;
};

}  // namespace graft
