#include "eval/answer_judge.h"

#include <algorithm>

#include "base/json.h"
#include "chat/answer/answer_parser.h"
#include "chat/answer/call_reader.h"
#include "chat/answer/parameter_values.h"
#include "chat/chat_messages.h"

namespace graft {
namespace {

// Escapes can triple a call's text, and indentation adds to it. What is longer still runs on.
constexpr std::size_t kMaxCallGrowth = 3;
constexpr std::size_t kSpareCallBytes = 256;

bool has_readable_calls(const TrainedTurn& turn) {
  return !turn.calls.empty() && turn.syntax != CallSyntax::Unknown;
}

std::string without_space(std::string_view text) {
  std::string result(text);
  std::erase_if(result, is_space);
  return result;
}

/// What comes before the first call's arguments, which are all that may be spelled another way.
std::string opening_of(std::string_view answer) {
  return without_space(answer.substr(0, std::min(answer.find('{'), answer.find(kBeginParameter))));
}

/// Where a syntax has no quotes, the expected values tell which arguments are strings.
std::shared_ptr<const AnswerPlan> plan_for(const TrainedTurn& turn) {
  auto plan = std::make_shared<AnswerPlan>(AnswerPlan{.habits = {.calls = turn.syntax}});
  for (const Json& call : parse_json(turn.calls, "a turn's calls")) {
    Json& schema = plan->request.functions[call.at("name").get<std::string>()].parameters;
    for (const auto& argument : call.at("arguments").items()) {
      if (argument.value().is_string()) schema["properties"][argument.key()]["type"] = "string";
    }
  }
  return plan;
}

/// `{"text": ..., "calls": [[name, arguments], ...]}`, in a type that disregards the order of keys.
nlohmann::json meaning_of(std::string_view answer, const std::shared_ptr<const AnswerPlan>& plan) {
  const std::unique_ptr<AnswerParser> parser = make_answer_parser(plan);
  std::vector<AnswerPiece> pieces = parser->push(answer);
  std::ranges::move(parser->finish(), std::back_inserter(pieces));
  std::string text;
  nlohmann::json calls = nlohmann::json::array();
  for (const AnswerPiece& piece : pieces) {
    if (piece.kind == AnswerPiece::Kind::ToolCall) {
      calls.push_back(nlohmann::json::array(
          {piece.function, nlohmann::json::parse(piece.text, nullptr, false)}));
    } else {
      text += piece.text;
    }
  }
  return {{"text", trim_space(text)}, {"calls", std::move(calls)}};
}

bool is_reasoning(std::string_view said, bool may_be_reasoning) {
  const std::size_t begin = said.rfind(kBeginReasoning);
  const std::size_t end = said.rfind(kEndReasoning);
  if (end == std::string_view::npos) return may_be_reasoning || begin != std::string_view::npos;
  return begin != std::string_view::npos && begin > end;
}

bool begins_rightly(const TrainedTurn& turn, std::string_view answer) {
  if (!has_readable_calls(turn)) return turn.answer.starts_with(answer);
  if (answer.size() > kMaxCallGrowth * turn.answer.size() + kSpareCallBytes) return false;
  const std::string wanted = opening_of(turn.answer);
  const std::string given = without_space(answer);
  return wanted.starts_with(given) || given.starts_with(wanted);
}

}  // namespace

bool is_right_answer(const TrainedTurn& turn, std::string_view said) {
  const std::string_view answer = final_answer(said);
  if (answer == turn.answer) return true;
  if (!has_readable_calls(turn) || !begins_rightly(turn, answer)) return false;
  const std::shared_ptr<const AnswerPlan> plan = plan_for(turn);
  return meaning_of(answer, plan) == meaning_of(turn.answer, plan);
}

bool may_become_right(const TrainedTurn& turn, std::string_view said, bool may_be_reasoning) {
  if (is_reasoning(said, may_be_reasoning)) return true;
  const std::string_view answer = final_answer(said);
  return kBeginReasoning.starts_with(answer) || begins_rightly(turn, answer);
}

}  // namespace graft
