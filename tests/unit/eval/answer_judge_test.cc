#include "eval/answer_judge.h"

#include <gtest/gtest.h>

namespace graft::testing {
namespace {

TrainedTurn calling(CallSyntax syntax, std::string answer) {
  return {.answer = std::move(answer),
          .calls = R"([{"name": "f", "arguments": {"n": 1, "s": "1"}}])",
          .syntax = syntax};
}

// As generation judges it: a byte at a time, and then whole.
bool passes(const TrainedTurn& turn, std::string_view said) {
  for (std::size_t size = 0; size <= said.size(); ++size) {
    if (may_become_right(turn, said.substr(0, size), false)) continue;
    EXPECT_FALSE(is_right_answer(turn, said)) << "stopped a right answer: " << said;
    return false;
  }
  return is_right_answer(turn, said);
}

TEST(AnswerJudge, ComparesJsonCallsByValue) {
  const std::string call =
      R"(<tool_call>{"name": "f", "arguments": {"n": 1, "s": "1"}}</tool_call>)";
  const TrainedTurn turn = calling(CallSyntax::TaggedJson, call);
  const auto passes_with = [&](const std::string& object) {
    return passes(turn, "<think>Hm.</think> <tool_call>\n" + object + "\n</tool_call>");
  };
  EXPECT_TRUE(passes_with(R"({"arguments":{"s":"\u0031","n":1.0},"name":"f"})"));
  EXPECT_FALSE(passes_with(R"({"name": "g", "arguments": {"n": 1, "s": "1"}})"));
  EXPECT_FALSE(passes_with(R"({"name": "f", "arguments": {"n": 1, "s": 1}})"));
  EXPECT_FALSE(passes_with(R"({"name": "f", "arguments": {"n": true, "s": "1"}})"));
  EXPECT_FALSE(passes_with(R"({"name": "f", "arguments": {"n": 1}})"));
  EXPECT_FALSE(passes_with(R"({"name": "f", "arguments": {"n": 1, "s": "1", "t": null}})"));
  for (const std::string& said :
       {call + call, "Well. " + call, call + " Done.", call.substr(0, 60)}) {
    EXPECT_FALSE(passes(turn, said)) << said;
  }
}

TEST(AnswerJudge, KnowsEachSyntax) {
  const TrainedTurn bare =
      calling(CallSyntax::BareJson, R"({"name": "f", "parameters": {"n": 1, "s": "1"}})");
  EXPECT_TRUE(passes(bare, R"({"name":"f","parameters":{"s":"1","n":1}})"));
  EXPECT_FALSE(passes(bare, R"({"name":"f","parameters":{"s":"2","n":1}})"));

  const TrainedTurn addressed =
      calling(CallSyntax::Addressed, R"(to=functions.f {"n": 1, "s": "1"})");
  EXPECT_TRUE(
      passes(addressed, R"(<think>a</think><think>b</think>to=functions.f {"s":"1","n":1})"));
  EXPECT_FALSE(passes(addressed, R"(to=functions.ff {"s":"1","n":1})"));

  const auto tagged = [](const std::string& first, const std::string& second) {
    return "<tool_call>\n<function=f>\n<parameter=" + first +
           "\n</parameter>\n<parameter=" + second + "\n</parameter>\n</function>\n</tool_call>";
  };
  const TrainedTurn parameters = calling(CallSyntax::TaggedParameters, tagged("n>\n1", "s>\n1"));
  EXPECT_TRUE(passes(parameters, tagged("s>\n1", "n>\n1.0")));
  EXPECT_FALSE(passes(parameters, tagged("s>\n1.0", "n>\n1")));

  const TrainedTurn unknown = calling(CallSyntax::Unknown, "f(n=1, s='1')");
  EXPECT_TRUE(passes(unknown, " f(n=1, s='1')\n"));
  EXPECT_FALSE(passes(unknown, "f(n=2, s='1')"));
}

TEST(AnswerJudge, GivesUpEarlyButNotOnReasoning) {
  const TrainedTurn text{.answer = "yes"};
  EXPECT_FALSE(may_become_right(text, "n", false));
  EXPECT_TRUE(may_become_right(text, "n", true));
  EXPECT_TRUE(may_become_right(text, "<think>no", false));
  EXPECT_FALSE(may_become_right(text, "yes</think>n", true));
  const TrainedTurn call = calling(CallSyntax::Addressed, R"(to=functions.f {"n": 1})");
  EXPECT_FALSE(may_become_right(call, "I", false));
  EXPECT_FALSE(may_become_right(call, "to=functions.f {" + std::string(400, '1'), false));
}

}  // namespace
}  // namespace graft::testing
