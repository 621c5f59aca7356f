#include "chat/answer/content_parser.h"

#include <utility>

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

}  // namespace

void add_text(std::vector<AnswerPiece>& pieces, AnswerPiece::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (pieces.empty() || pieces.back().kind != kind) pieces.push_back({.kind = kind});
  pieces.back().text += text;
}

void ContentParser::push(std::string_view text, std::vector<AnswerPiece>& pieces) {
  for (; !text.empty() && may_call(); text.remove_prefix(1)) take(text.front(), pieces);
  add_content(text, pieces);
}

void ContentParser::finish(std::vector<AnswerPiece>& pieces) {
  reader_.reset();
  add_content(std::exchange(candidate_, ""), pieces);
  add_text(pieces, AnswerPiece::Kind::Content, std::exchange(space_, ""));
}

bool ContentParser::may_call() const {
  return !plan_.request.functions.empty() && (!has_content_ || plan_.text_before_calls());
}

// What turns out to be no call is not searched again, which keeps the time linear.
void ContentParser::take(char byte, std::vector<AnswerPiece>& pieces) {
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
    reader_ = syntax == CallSyntax::TaggedParameters ? make_parameter_call_reader()
                                                     : make_json_call_reader(syntax);
    take(byte, pieces);
  } else if (may_call() && is_space(byte)) {
    if (!follows_call_) space_ += byte;
  } else if (!follows_call_ || byte != ';' || syntax != CallSyntax::BareJson) {
    add_content({&byte, 1}, pieces);
  }
}

void ContentParser::end_call(std::vector<AnswerPiece>& pieces) {
  const std::string text = std::exchange(candidate_, "");
  std::optional<AnswerPiece> call = reader_->call(text, plan_.request.functions);
  reader_.reset();
  if (!call || breaks_schema(plan_, *call)) return add_content(text, pieces);
  if (!has_called_ || plan_.several_calls()) pieces.push_back(*std::move(call));
  space_.clear();
  has_called_ = true;
  follows_call_ = true;
}

void ContentParser::add_content(std::string_view text, std::vector<AnswerPiece>& pieces) {
  if (text.empty()) return;
  // The words on the two sides of a call must not run together.
  if (follows_call_ && has_content_) space_ = "\n";
  add_text(pieces, AnswerPiece::Kind::Content, std::exchange(space_, ""));
  add_text(pieces, AnswerPiece::Kind::Content, text);
  has_content_ = true;
  follows_call_ = false;
}

}  // namespace graft
