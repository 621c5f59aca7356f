#include <fmt/core.h>
#include <rapidcheck.h>
#include <zlib.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "data/dataset.h"
#include "data/text_input.h"
#include "support/helpers.h"
#include "text/tokenizer/spec.h"

namespace graft {
namespace {

using namespace std::string_literals;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::refuses;
using Texts = std::vector<std::string>;

// Each byte's id is its value, and the end token is `$`.
ChatFormat byte_format(const ChatSettings& settings, Reporter& reporter) {
  TokenizerSpec spec;
  for (int byte = 0; byte < 256; ++byte)
    spec.model.tokens.push_back(fmt::format("<0x{:02X}>", byte));
  spec.model.byte_fallback = true;
  spec.added_tokens = {{.text = "$", .special = true, .normalized = false}};
  spec.decoder.bytes = DecoderSpec::Bytes::Fallback;
  const std::string source =
      "{{ strftime_now('%Y ') if dated }}"
      "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}${% endfor %}"
      "{{ 'a:' if add_generation_prompt }}";
  return {{.tokenizer = Tokenizer(std::move(spec), "bytes"),
           .eos = 256,
           .end_tokens = {256},
           .templates = {{"default", source}}},
          settings,
          reporter};
}

/// The text, with what is trained in brackets.
std::string show(const LabelledSequence& sequence) {
  std::string text;
  bool open = false;
  for (std::size_t i = 0; i < sequence.tokens.size(); ++i) {
    const bool trained = i < sequence.labels.size() && sequence.labels[i] != kNoLabel;
    if (std::exchange(open, trained) != trained) text += trained ? '[' : ']';
    text += sequence.tokens[i] == 256 ? '$' : static_cast<char>(sequence.tokens[i]);
  }
  return open ? text + ']' : text;
}

std::string gzipped(const std::string& text) {
  const testing::TempFolder folder;
  const Path path = folder.path() / "packed";
  gzFile file = ::gzopen(path.c_str(), "wb");
  ::gzwrite(file, text.data(), text.size());
  ::gzclose(file);
  return read_file(path, kMaxRowBytes);
}

/// Latin-1 text in units of `width` bytes.
std::string widened(const std::string& text, int width, bool big_endian) {
  std::string wide;
  const std::string zeros(width - 1, '\0');
  for (const char byte : text) wide += big_endian ? zeros + byte : byte + zeros;
  return wide;
}

struct Data : ::testing::Test {
  ChatFormatSource source() {
    return [this]() -> const ChatFormat& { return chat.emplace(byte_format(chat_settings, said)); };
  }

  Dataset load(const std::string& name, const std::string& text) {
    settings.path = folder.write(name, text);
    said = {};
    return Dataset::load(settings, source(), said);
  }

  Texts rows(const std::string& name, const std::string& text) {
    const Dataset data = load(name, text);
    Texts shown;
    for (std::int64_t row = 0; row < data.rows(); ++row) {
      for (const LabelledSequence& sequence : data.read(row)) shown.push_back(show(sequence));
    }
    return shown;
  }

  Texts prompts(const std::string& name, const std::string& text) {
    settings.path = folder.write(name, text);
    Texts shown;
    for (const Question& question : read_questions(settings, source(), said)) {
      shown.push_back(show({question.prompt}));
    }
    return shown;
  }

  auto loading(const std::string& name, const std::string& text) {
    return [=, this] { load(name, text); };
  }

  testing::TempFolder folder;
  testing::RecordingReporter said;
  DataSettings settings{.vocabulary = 257};
  ChatSettings chat_settings;
  std::optional<ChatFormat> chat;
};

TEST_F(Data, EveryWayToSaveATableGivesTheSameRows) {
  const std::string clean = "prompt,completion\ncafé,\"a, b\"\nx,007\n";
  const std::string western = "prompt\tcompletion\r\ncaf\xE9\ta, b\r\nx\t007\r\n";
  const std::string first = R"({"prompt": "café", "completion": "a, b"})";
  const std::string second = R"({"prompt": "x", "completion": "007"})";
  const std::vector<std::pair<std::string, std::string>> files = {
      {"clean.csv", clean},
      {"nameless", clean},
      {"packed.csv.gz", gzipped(clean)},
      {"members", gzipped(clean.substr(0, 22)) + gzipped(clean.substr(22))},
      {"mark.csv", "\xEF\xBB\xBF" + clean},
      {"crlf.csv", "prompt,completion\r\ncafé,\"a, b\"\r\nx,007"},
      {"doubled.csv", "prompt,completion\r\r\ncafé,\"a, b\"\r\r\nx,007\r\r\n"},
      {"mac.csv", "prompt,completion\rcafé,\"a, b\"\rx,007\r"},
      {"blank.csv", "\n\nprompt,completion\n\ncafé,\"a, b\"\n,\n \nx,007\n\n"},
      {"semicolons.csv", "prompt;completion\ncafé;a, b\nx;007\n"},
      {"sep.csv", "sep=^\nprompt^completion\ncafé^a, b\nx^007\n"},
      {"title.csv", "My data, 2024\n\n" + clean},
      {"title", "My data\n" + clean},
      {"case.csv", " Prompt ,COMPLETION\ncafé,\"a, b\"\nx,007\n"},
      {"spaces.csv", "prompt, completion\ncafé , \"a, b\"\nx, 007\n"},
      {"index.csv", ",completion,prompt,\n0,\"a, b\",café,\n1,007,x\n"},
      {"joined.csv", "prompt,completion\ncafé,\"a, b\"\n\xEF\xBB\xBFprompt,completion\nx,007\n"},
      {"western.tsv", western},
      {"excel.txt", "\xFF\xFE" + widened(western, 2, false)},
      {"big.tsv", "\xFE\xFF" + widened(western, 2, true)},
      {"unmarked.tsv", widened(western, 2, false)},
      {"wide.tsv", "\xFF\xFE\0\0"s + widened(western, 4, false)},
      {"lines.jsonl", first + "\r\n\r\n" + second},
      {"lines.txt", first + ",\n\xEF\xBB\xBF" + second + "\n"},
      {"array.json", "[" + first + "," + second + "]"},
      {"array", "\n[\n  " + first + ",\n  " + second + ",\n]\n"},
      {"indented.jsonl", "{\n" + first.substr(1) + "\n{\n" + second.substr(1)},
  };
  for (const auto& [name, text] : files) {
    EXPECT_EQ(rows(name, text), Texts({"u:café$a:[a, b$]", "u:x$a:[007$]"})) << name;
    EXPECT_EQ(said.warnings.size(), name == "western.tsv" || name == "title.csv" ? 1 : 0) << name;
  }
}

TEST_F(Data, QuotedCellsComeBackAsTheyWereWritten) {
  settings.raw = true;
  EXPECT_TRUE(rc::check([&] {
    const auto cell = rc::gen::container<std::string>(rc::gen::elementOf("a \",;\t\n{"s));
    const char delimiter = *rc::gen::elementOf(",;\t"s);
    std::string text = fmt::format("prompt{}completion\n", delimiter);
    Texts expected;
    for (int row = 0; row < 3; ++row) {
      const Texts cells = {*cell + "p", *cell};
      for (const std::string& value : cells) {
        text += '"';
        for (const char letter : value) text.append(letter == '"' ? 2 : 1, letter);
        text += {'"', &value == &cells.back() ? '\n' : delimiter};
      }
      expected.push_back(cells[0] + "[" + cells[1] + "$]");
    }
    RC_ASSERT(rows("cells.csv", text) == expected);
  }));
}

TEST_F(Data, AQuoteInAnUnquotedTabSeparatedCellIsText) {
  EXPECT_THAT(rows("a.tsv", "prompt\tcompletion\n\"Hi\" he said\t5\" disk\n"),
              ElementsAre("u:\"Hi\" he said$a:[5\" disk$]"));
}

TEST_F(Data, EachLineOfPlainTextIsARow) {
  EXPECT_THAT(rows("a.txt", "Text, or so\r\n\r\n {so}, yes\n"),
              ElementsAre("T[ext, or so$]", " [{so}, yes$]"));
  EXPECT_THAT(said.notices, ElementsAre(HasSubstr("2 rows of plain text")));
}

TEST_F(Data, KindsAreDetectedInOrder) {
  std::string row = R"("text": "tt"})";
  const auto with = [&](const std::string& fields) {
    row = fields + ", " + row;
    return rows("a.jsonl", "{" + row).at(0);
  };
  EXPECT_EQ(with(R"("messages": null)"), "t[t$]");
  EXPECT_EQ(with(R"("question": "q", "answer": 4)"), "u:q$a:[4$]");
  EXPECT_EQ(with(R"("instruction": "i", "input": "", "output": "o")"), "u:i$a:[o$]");
  EXPECT_EQ(with(R"("prompt": "p", "completion": "c")"), "u:p$a:[c$]");
  EXPECT_EQ(with(R"("conversations": [{"from": "human", "value": "h"}, )"
                 R"({"from": "gpt", "value": "g"}])"),
            "u:h$a:[g$]");
  EXPECT_EQ(with(R"("input_ids": [65, 66])"), "A[B]");
  settings.prompt_column = "output";
  settings.completion_column = "Text";
  EXPECT_EQ(with(R"("id": 1)"), "u:o$a:[tt$]");
  EXPECT_THAT(said.notices, ElementsAre(AllOf(HasSubstr("`output` + `Text`"),
                                              HasSubstr("unused fields: `id`, `input_ids`"))));
}

TEST_F(Data, TokenIdsAreKeptAsGivenAndNeedNoTokenizer) {
  const Dataset data = load("a.jsonl", R"({"input_ids": [5, 256, 0, 7], "labels": [5, -100, 0, 9]}
      {"input_ids": [0, 1, 2, 0], "attention_mask": [0, 1, 1, 0]}
      {"input_ids": [1, 2], "labels": [1, -100]})");
  EXPECT_FALSE(chat.has_value());
  ASSERT_EQ(data.rows(), 2);
  EXPECT_EQ(data.read(0).at(0).tokens, std::vector({5, 256, 0, 7}));
  EXPECT_EQ(data.read(0).at(0).labels, std::vector({-100, -100, 0, 9}));
  EXPECT_THAT(data.size(0), FieldsAre(4, 2, 4));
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
      {R"({"prompt": "a", "completion": {}})", "must be text"},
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
    settings.skip_bad_rows = false;
    EXPECT_THAT(loading("a.jsonl", text), AllOf(refuses("a.jsonl, line 3: "), refuses(cause)));
    settings.skip_bad_rows = true;
    EXPECT_THAT(rows("a.jsonl", text), ElementsAre("a[é$]", "b[é$]"));
    EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("skipped 1 row (line 3)")));
  }
}

TEST_F(Data, ABrokenRowOfATableSpoilsNoOther) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"a,b,c", "the row has 3"},
      {"a", "the row has 1"},
      {"\"a,b", "quote"},
      {"\"a\"b,c", "quote"},
      {"```", "Markdown code fence"},
      {std::string("a\0,b", 4), "NUL byte"}};
  for (const auto& [line, cause] : cases) {
    const std::string text = "prompt,completion\n\"1\n2\",x\n" + line + "\n3,y\n\"4\",z\n";
    settings.skip_bad_rows = false;
    EXPECT_THAT(loading("a.csv", text), AllOf(refuses("a.csv, line 4: "), refuses(cause)));
    settings.skip_bad_rows = true;
    EXPECT_THAT(rows("a.csv", text), ElementsAre("u:1\n2$a:[x$]", "u:3$a:[y$]", "u:4$a:[z$]"));
  }
}

TEST_F(Data, FilesThatCannotBeReadAreRefusedEvenWhenSkipping) {
  settings.skip_bad_rows = true;
  const std::string row = R"({"text": "ab"})";
  EXPECT_THAT(loading("a.jsonl", " \n"), refuses("no rows"));
  EXPECT_THAT(loading("a.csv", "prompt,completion\n"), refuses("no rows"));
  EXPECT_THAT(loading("a", "q,a\n1,2\n"), refuses("has `q`, `a`; name two fields"));
  EXPECT_THAT(loading("a.csv", "text,text\n1,2\n"), refuses("two columns are named"));
  EXPECT_THAT(loading("a.json", "[" + row + ",\n" + row), refuses("line 2: the JSON array"));
  EXPECT_THAT(loading("a.json", "[" + row + ",\n{\"te"), refuses("line 2: the JSON value"));
  EXPECT_THAT(loading("a.gz", gzipped(row).substr(0, 20)), refuses("cut off"));
  EXPECT_THAT(loading("a.bin", std::string("abc\x01\0text", 9)), refuses("binary file"));
  EXPECT_THAT(loading("a.parquet", "PAR1\x15\x04"), refuses("Parquet"));
  EXPECT_THAT(loading("a.txt", std::string(kMaxRowBytes + 1, 'a')), refuses("limit of 32 MiB"));
}

TEST_F(Data, ABrokenFirstLineDoesNotMakeJsonPlainText) {
  EXPECT_THAT(loading("a", "oops\n{\"text\": \"ab\"}\n"), refuses("line 1: the row is not valid"));
  const std::string array = "[\n  {\n    \"text\": \"ab\"\n  }\n]\n";
  EXPECT_THAT(loading("a", "```json\n" + array + "```"), refuses("line 1: the line is a Markdown"));
  EXPECT_THAT(loading("a", "// One\n// Two\n" + array), refuses("line 1: the line is a comment"));
  EXPECT_THAT(rows("a", "# ab\ncd"), ElementsAre("#[ ab$]", "c[d$]"));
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
  settings.raw = true;
  EXPECT_THAT(rows("a.csv", "prompt,completion\nabcd,e\nab,c\n"), ElementsAre("ab[c$]"));
  EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("dropped 1 row (line 2), so 50.0%")));
  EXPECT_THAT(loading("a.csv", "prompt,completion\nabcd,e\n"), refuses("no row is left"));
}

TEST_F(Data, ThreadsAndSlicesChangeNothing) {
  std::string text = "text\r\n";
  Texts expected;
  for (int row = 0; row < 3000; ++row) {
    std::string body = std::to_string(row);
    for (int i = 0; i < row % 97; ++i) body += "é";
    text += "\"x\r\n" + body + "\"\r\n";
    expected.push_back("x[\n" + body + "$]");
  }
  const std::uint64_t fingerprint = load("a.csv", text).fingerprint();
  settings.threads = 3;
  EXPECT_EQ(rows("a.csv", text), expected);
  EXPECT_EQ(load("a.csv", text).fingerprint(), fingerprint);
  EXPECT_NE(load("a.csv", text + "more").fingerprint(), fingerprint);
  EXPECT_THAT(loading("a.csv", text + "a,b\nc,d"), refuses("line 6002: "));
}

TEST_F(Data, KeepsQuestionsForExactMatch) {
  settings.keep_questions = true;
  const Dataset data = load("a.jsonl", R"({"prompt": "q", "completion": "<think>hm</think> yes!! "}
      {"text": "ab"})");
  EXPECT_EQ(show({data.question(0).prompt}), "u:q$a:");
  EXPECT_EQ(data.question(0).answer, "yes!!");
  EXPECT_THAT([&] { data.question(1); }, refuses("no answer"));
  EXPECT_THAT(said.warnings, Contains(HasSubstr("mixes kinds")));
}

TEST_F(Data, PromptsForGenerationNeedNoAnswer) {
  EXPECT_THAT(prompts("a.jsonl", R"({"prompt": "a"}
      {"instruction": "b", "input": "c", "output": "d"}
      {"text": "e"})"),
              ElementsAre("u:a$a:", "u:b\n\nc$a:", "e"));
  EXPECT_THAT(prompts("a.txt", "a\nb\n"), ElementsAre("u:a$a:", "u:b$a:"));
  settings.raw = true;
  settings.prompt_column = "q";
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
  settings.raw = true;
  load("a.txt", "ab");
  EXPECT_THAT(said.warnings, ElementsAre(HasSubstr("--raw has no effect")));
  settings.prompt_column = "prompt";
  EXPECT_THAT(loading("a.jsonl", own), refuses("needs --completion-column"));
}

TEST_F(Data, APinnedTimeIsWhatTheTemplatePrints) {
  chat_settings = {.template_kwargs = R"({"dated": true})", .unix_time = 1'000'000'000};
  ::unsetenv("SOURCE_DATE_EPOCH");
  EXPECT_THAT(rows("a.csv", "prompt,completion\np,c\n"), ElementsAre("2001 u:p$a:[c$]"));
}

}  // namespace
}  // namespace graft
