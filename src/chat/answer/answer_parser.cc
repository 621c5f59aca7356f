#include "chat/answer/answer_parser.h"

#include <string>
#include <utility>

#include "chat/answer/content_parser.h"
#include "chat/chat_messages.h"

namespace graft {
namespace {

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
