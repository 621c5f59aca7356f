#include "data_fixture.h"

namespace graft::testing {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

TEST_F(Data, KindsAreDetectedInOrder) {
  std::string row = R"("text": "q4"})";
  const auto with = [&](const std::string& fields) {
    row = fields + ", " + row;
    return rows("a.jsonl", "{" + row).at(0);
  };
  EXPECT_EQ(with(R"("messages": null)"), "q[4$]");
  EXPECT_EQ(with(R"("question": "q", "answer": 4)"), "u:q$a:[4$]");
  EXPECT_EQ(with(R"("prompt": "q4", "completion": "c")"), "u:q4$a:[c$]");
  EXPECT_EQ(with(R"("instruction": "i", "input": "", "output": "o")"), "u:q4$a:[c$]");
  EXPECT_EQ(with(R"("conversations": [{"from": "human", "value": "q4?"}, )"
                 R"({"from": "gpt", "value": "i"}])"),
            "u:q4?$a:[i$]");
  EXPECT_EQ(with(R"("input_ids": [65, 66])"), "A[B]");
  settings.options.prompt_column = "output";
  settings.options.completion_column = "Text";
  EXPECT_EQ(with(R"("id": 1)"), "u:o$a:[q4$]");
  EXPECT_THAT(said.notices, ElementsAre(AllOf(HasSubstr("`output` + `text`"),
                                              HasSubstr("`input_ids`"), HasSubstr("`id`"))));
}

TEST_F(Data, TokenIdsAreKeptAsGivenAndNeedNoTokenizer) {
  const Dataset data = load("a.jsonl", R"({"input_ids": [5, 256, 0, 7], "labels": [5, -100, 0, 9]}
      {"input_ids": [0, 1, 2, 0], "attention_mask": [0, 1, 1, 0]}
      {"input_ids": [1, 2], "labels": [1, -100]})");
  EXPECT_FALSE(chat.has_value());
  ASSERT_EQ(data.rows(), 2);
  EXPECT_EQ(data.read(0).at(0).tokens, std::vector({5, 256, 0, 7}));
  EXPECT_EQ(data.read(0).at(0).labels, std::vector({-100, -100, 0, 9}));
  EXPECT_THAT(data.size(0), FieldsAre(4, 2, 4, 4));
  EXPECT_EQ(data.read(1).at(0).tokens, std::vector({1, 2}));
  EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("dropped 1 row (line 3)")));
}

TEST_F(Data, ABadRowIsNamedByItsLineOrSkipped) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"prompt": "a", "compl)", "not valid JSON"},
      {"[1, 2]", "must be a JSON object"},
      {R"({"prompt": "a", "completion": null})", "no `completion`"},
      {R"({"instruction": null, "output": "a"})", "has `output` but no `instruction`"},
      {"```", "Markdown code fence"},
      {"// a note", "is a comment"},
      {R"({"text": {"a": 1}})", "must be text"},
      {R"({"Text": "a", "TEXT": "b"})", "2 fields could be"},
      {R"({"data": [{"text": "a"}]})", "if `data` holds the rows"},
      {R"({"messages": [{"role": "user", "content": "a"}]})", "no assistant turn"},
      {R"({"messages": [{"role": "robot", "content": "a"}]})", "`robot`"},
      {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "`image`"},
      {R"({"input_ids": [1, 257]})", "token id 257 is outside"},
      {R"({"input_ids": [1, -1]})", "token id -1 is outside"},
      {R"({"input_ids": [1, 4294967297]})", "beyond any vocabulary"},
      {R"({"input_ids": [1, 1.5]})", "whole numbers"},
      {R"({"input_ids": [1, 2], "labels": [1, 300]})", "label 300 is outside"},
      {R"({"input_ids": [1, 2], "labels": [1]})", "equally long"},
      {"{\"text\": \"\xE9\"}", "not valid UTF-8"},
      {"{\"text\": " + std::string(200, '['), "nested deeper"},
  };
  for (const auto& [line, cause] : cases) {
    const std::string text = "{\"text\": \"aé\"}\n\n" + line + "\n{\"text\": \"bé\"}\n";
    settings.options.skip_bad_rows = false;
    EXPECT_THAT(loading("a.jsonl", text), AllOf(refuses("a.jsonl, line 3: "), refuses(cause)));
    settings.options.skip_bad_rows = true;
    EXPECT_THAT(rows("a.jsonl", text), ElementsAre("a[é$]", "b[é$]"));
    EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("skipped 1 row (line 3)")));
  }
}

TEST_F(Data, TokensOfTextAreCheckedAgainstTheVocabulary) {
  settings.vocabulary = 256;
  EXPECT_THAT(loading("a.txt", "ab"), refuses("token id 256 is outside"));
}

TEST_F(Data, LongRowsAreSplitCutOrDropped) {
  settings.max_length = 4;
  EXPECT_THAT(rows("a.txt", "abcdefgh"), ElementsAre("a[bcd]", "e[fg]", "h[$]"));
  EXPECT_THAT(rows("a.jsonl", R"({"input_ids": [65, 66, 67, 68, 69]})"), ElementsAre("A[BCD]"));
  EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("25.0% of the trained tokens")));
  settings.options.raw = true;
  EXPECT_THAT(rows("a.csv", "prompt,completion\nabcd,e\nab,c\n"), ElementsAre("ab[c$]"));
  EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("dropped 1 row (line 2), so 50.0%")));
  EXPECT_THAT(loading("a.csv", "prompt,completion\nabcd,e\n"), refuses("no row is left"));
}

TEST_F(Data, KeepsQuestionsForExactMatch) {
  settings.keep_questions = true;
  const Dataset data = load("a.jsonl", R"({"prompt": "q", "completion": "<think>hm</think> yes!! "}
      {"text": "ab"})");
  EXPECT_EQ(data.turns(0).turns.at(0).prompt_length, std::ssize("u:q$a:") - 1);
  EXPECT_EQ(data.turns(0).turns.at(0).answer, "yes!!");
  EXPECT_THAT([&] { data.turns(1); }, refuses("no answer"));
  EXPECT_THAT(said.warnings, Contains(HasSubstr("mixes kinds")));
}

TEST_F(Data, PromptsForGenerationNeedNoAnswer) {
  EXPECT_THAT(prompts("a.jsonl", R"({"prompt": "a"}
      {"instruction": "b", "input": "c", "output": "d"}
      {"text": "e"})"),
              ElementsAre("u:a$a:", "u:b\n\nc$a:", "e"));
  EXPECT_THAT(prompts("a.txt", "a\nb\n"), ElementsAre("u:a$a:", "u:b$a:"));
  settings.options.raw = true;
  settings.options.prompt_column = "q";
  EXPECT_THAT(prompts("a.csv", "id,q\n1,a\n"), ElementsAre("a"));
}

TEST_F(Data, OptionsWithoutEffectAreReported) {
  const std::string own = R"({"system": "own", "prompt": "p", "completion": "c"})";
  chat_settings.system = "given";
  EXPECT_THAT(rows("a.jsonl", own + "\n" + R"({"prompt": "p", "completion": "c"})"),
              ElementsAre("s:own$u:p$a:[c$]", "s:given$u:p$a:[c$]"));
  EXPECT_THAT(said.warnings, IsEmpty());
  load("a.jsonl", own);
  EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("--system has no effect")));
  settings.options.raw = true;
  load("a.txt", "ab");
  EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("--raw has no effect")));
}

TEST_F(Data, APinnedTimeIsWhatTheTemplatePrints) {
  chat_settings = {.template_kwargs = R"({"dated": true})", .unix_time = 1'000'000'000};
  ::unsetenv("SOURCE_DATE_EPOCH");
  EXPECT_THAT(rows("a.csv", "prompt,completion\np,c\n"), ElementsAre("2001 u:p$a:[c$]"));
}

}  // namespace
}  // namespace graft::testing
