#include "chat/answer/answer_parser.h"

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "chat/answer/call_reader.h"
#include "chat/chat_messages.h"

namespace graft {
namespace {

char first_byte_of_call(CallSyntax syntax) {
  if (syntax == CallSyntax::BareJson) return '{';
  return syntax == CallSyntax::Addressed ? kCallAddress.front() : kBeginCall.front();
}

// A grammar that allows a JSON answer lets a bare call through with any arguments.
bool breaks_schema(const AnswerPlan& plan, const AnswerPiece& call) {
  if (plan.habits.calls != CallSyntax::BareJson || plan.request.must_call) return false;
  const OfferedFunction& function = plan.request.functions.at(call.function);
  return function.held && !Grammar::json_schema(function.parameters).matches(call.text);
}

/// Adds `text` to the last piece if that is of its kind, and otherwise as a new one.
void add_text(std::vector<AnswerPiece>& pieces, AnswerPiece::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (pieces.empty() || pieces.back().kind != kind) pieces.push_back({.kind = kind});
  pieces.back().text += text;
}

/// Splits what follows an answer's reasoning into content and tool calls.
class ContentParser {
 public:
  explicit ContentParser(const AnswerPlan& plan) : plan_(plan) {}

  void push(std::string_view text, std::vector<AnswerPiece>& pieces) {
    for (; !text.empty() && may_call(); text.remove_prefix(1)) take(text.front(), pieces);
    add_content(text, pieces);
  }

  void finish(std::vector<AnswerPiece>& pieces) {
    reader_.reset();
    add_content(std::exchange(candidate_, ""), pieces);
    add_text(pieces, AnswerPiece::Kind::Content, std::exchange(space_, ""));
  }

 private:
  bool may_call() const {
    return !plan_.request.functions.empty() && (!has_content_ || plan_.text_before_calls());
  }

  // What turns out to be no call is not searched again, which keeps the time linear.
  void take(char byte, std::vector<AnswerPiece>& pieces) {
    const CallSyntax syntax = plan_.habits.calls;
    if (reader_) {
      candidate_ += byte;
      const CallReader::Step step = reader_->step(candidate_);
      if (step == CallReader::Step::Done) end_call(pieces);
      if (step != CallReader::Step::Wrong) return;
      reader_.reset();
      candidate_.pop_back();
      add_content(std::exchange(candidate_, ""), pieces);
    }
    if (may_call() && byte == first_byte_of_call(syntax)) {
      reader_ = make_call_reader(syntax);
      take(byte, pieces);
    } else if (may_call() && is_space(byte)) {
      if (!follows_call_) space_ += byte;
    } else if (!follows_call_ || byte != ';' || syntax != CallSyntax::BareJson) {
      add_content({&byte, 1}, pieces);
    }
  }

  void end_call(std::vector<AnswerPiece>& pieces) {
    const std::string text = std::exchange(candidate_, "");
    std::optional<AnswerPiece> call = reader_->call(text, plan_.request.functions);
    reader_.reset();
    if (!call || breaks_schema(plan_, *call)) return add_content(text, pieces);
    if (!has_called_ || plan_.several_calls()) pieces.push_back(*std::move(call));
    space_.clear();
    has_called_ = true;
    follows_call_ = true;
  }

  void add_content(std::string_view text, std::vector<AnswerPiece>& pieces) {
    if (text.empty()) return;
    // The words on the two sides of a call must not run together.
    if (follows_call_ && has_content_) space_ = "\n";
    add_text(pieces, AnswerPiece::Kind::Content, std::exchange(space_, ""));
    add_text(pieces, AnswerPiece::Kind::Content, text);
    has_content_ = true;
    follows_call_ = false;
  }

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

class ReasoningParser : public AnswerParser {
 public:
  explicit ReasoningParser(std::shared_ptr<const AnswerPlan> plan)
      : plan_(std::move(plan)), content_(*plan_) {
    if (plan_->reasoning == Reasoning::Never) place_ = Place::Content;
    if (plan_->reasoning == Reasoning::Closed) place_ = Place::After;
  }

  std::vector<AnswerPiece> push(std::string_view text) override {
    for (; !text.empty() && place_ != Place::Content; text.remove_prefix(1)) take(text.front());
    content_.push(text, pieces_);
    return std::exchange(pieces_, {});
  }

  std::vector<AnswerPiece> finish() override {
    if (place_ == Place::Before) leave_start();
    if (place_ == Place::Inside) add_reasoning(std::exchange(tag_, ""));
    content_.finish(pieces_);
    return std::exchange(pieces_, {});
  }

 private:
  enum class Place : std::uint8_t { Before, Inside, After, Content };

  void take(char byte) {
    if (place_ == Place::Before) {
      take_before(byte);
    } else if (place_ == Place::Inside) {
      take_inside(byte);
    } else if (place_ == Place::Content || !is_space(byte)) {
      place_ = Place::Content;
      content_.push({&byte, 1}, pieces_);
    }
  }

  // A model may repeat the tag with which its prompt ends.
  void take_before(char byte) {
    if (tag_.empty() && is_space(byte)) {
      if (!has_reasoning_) space_ += byte;
    } else if (byte != kBeginReasoning[tag_.size()]) {
      leave_start();
      take(byte);
    } else if ((tag_ += byte) == kBeginReasoning) {
      tag_.clear();
      space_ = has_reasoning_ ? "\n" : "";
      follows_tag_ = true;
      place_ = Place::Inside;
    }
  }

  void leave_start() {
    const std::string held = std::exchange(space_, "") + std::exchange(tag_, "");
    place_ = plan_->reasoning == Reasoning::Opened ? Place::Inside : Place::Content;
    for (const char byte : held) take(byte);
  }

  void take_inside(char byte) {
    if (byte != kEndReasoning[tag_.size()]) add_reasoning(std::exchange(tag_, ""));
    if (byte == kEndReasoning[tag_.size()]) {
      if ((tag_ += byte) == kEndReasoning) end_reasoning();
    } else if (!is_space(byte)) {
      add_reasoning({&byte, 1});
    } else if (!follows_tag_) {
      space_ += byte;
    }
  }

  // In channels, reasoning may take several messages.
  void end_reasoning() {
    tag_.clear();
    space_.clear();
    place_ = plan_->habits.channels ? Place::Before : Place::After;
  }

  void add_reasoning(std::string_view text) {
    if (text.empty()) return;
    add_text(pieces_, AnswerPiece::Kind::Reasoning, std::exchange(space_, ""));
    add_text(pieces_, AnswerPiece::Kind::Reasoning, text);
    has_reasoning_ = true;
    follows_tag_ = false;
  }

  std::shared_ptr<const AnswerPlan> plan_;
  ContentParser content_;
  Place place_ = Place::Before;
  /// Held back: white space, and after it the start of a tag.
  std::string space_;
  std::string tag_;
  bool has_reasoning_ = false;
  bool follows_tag_ = true;
  std::vector<AnswerPiece> pieces_;
};

}  // namespace

std::unique_ptr<AnswerParser> make_answer_parser(std::shared_ptr<const AnswerPlan> plan) {
  return std::make_unique<ReasoningParser>(std::move(plan));
}

}  // namespace graft
