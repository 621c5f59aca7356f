#include <rapidcheck.h>
#include <zlib.h>

#include "base/strings.h"
#include "data/sources.h"
#include "data/text_input.h"
#include "data_fixture.h"

namespace graft::testing {
namespace {

using namespace std::string_literals;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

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
      {"excel.txt", "\xFF\xFE" + widened(western, 2, false)},
      {"big.tsv", "\xFE\xFF" + widened(western, 2, true)},
      {"wide.tsv", "\xFF\xFE\0\0"s + widened(western, 4, false)},
      {"lines.jsonl", first + "\r\n\r\n" + second},
      {"lines.txt", first + ",\n\xEF\xBB\xBF" + second + "\n"},
      {"array.json", "[" + first + "," + second + "]"},
      {"array", "\n[\n  " + first + ",\n  " + second + ",\n]\n"},
      {"indented.jsonl", "{\n" + first.substr(1) + "\n{\n" + second.substr(1)},
  };
  for (const auto& [name, text] : files) {
    EXPECT_EQ(rows(name, text), Texts({"u:café$a:[a, b$]", "u:x$a:[007$]"})) << name;
    EXPECT_EQ(said.warnings.size(), name == "title.csv" ? 1 : 0) << name;
  }
}

TEST_F(Data, QuotedCellsComeBackAsTheyWereWritten) {
  settings.options.raw = true;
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

TEST_F(Data, StrayQuotesDoNotSwallowRows) {
  const std::string table =
      "prompt|completion\na|b\n\"Quoted start|A\nsecond|B\nsize 5\"|C\nlast|D";
  for (const char* delimiter : {"\t", ",", ";"}) {
    const auto file = [&](const std::string& text) { return replace_all(text, "|", delimiter); };
    settings.options.skip_bad_rows = false;
    EXPECT_THAT(loading("a.csv", file(table)), refuses("a.csv, line 3: a quote joins 3 lines"));
    for (const char* lines : {"a|\"b\nc|d\"", "\"a|b\n\nc\"|d\n", "\"a|b\nc|d\"\n"}) {
      EXPECT_THAT(loading("a.csv", file("prompt|completion\n"s + lines)),
                  refuses("line 2: a quote joins"));
    }
    // The two ways out that the message gives.
    EXPECT_EQ(
        rows("a.csv", file(replace_all(table, "\"Quoted start", R"("""Quoted start")"))).size(), 5);
    EXPECT_EQ(rows("a.csv", file(replace_all(table, "|C", "|\"C\""))).size(), 3);
    // A cell that was quoted well says nothing of the later ones.
    EXPECT_THAT(loading("a.csv", file(replace_all(table, "a|b", "a|\"b\nc\""))),
                refuses("line 4: a quote joins 3 lines"));
    settings.options.skip_bad_rows = true;
    EXPECT_THAT(rows("a.csv", file(table)), ElementsAre("u:a$a:[b$]", "u:last$a:[D$]"));
  }
}

TEST_F(Data, ANamedEncodingKeepsItsStateAcrossBlocks) {
  struct Case {
    std::string encoding, start, unit, text;
  };
  // One triples in size, one is cut inside a character, and one has shifted to another alphabet.
  for (const auto& [encoding, start, unit, text] :
       {Case{"cp1252", "a", "\x80", "€"}, Case{"gbk", "a", "\xB5\xC6", "灯"},
        Case{"iso-2022-jp", "a\x1B$B", "F|", "日"}}) {
    std::string bytes = start;
    std::string expected = "a";
    for (int i = 0; i < 150'000; ++i) {
      bytes += unit;
      expected += text;
    }
    settings.options.encoding = encoding;
    EXPECT_TRUE(prompts("a.jsonl", R"({"text": ")" + bytes + (start == "a" ? "" : "\x1B(B") +
                                       "\"}") == Texts{expected})
        << encoding;
  }
}

TEST_F(Data, BytesOutsideTheNamedEncodingSpoilOnlyTheirRow) {
  settings.options.encoding = "utf-16le";
  const std::string text = widened("ab\nc", 2, false) + "\0\xDC"s + widened("\nde", 2, false);
  EXPECT_THAT(loading("a.txt", text), refuses("line 2: it is not valid utf-16le"));
  settings.options.skip_bad_rows = true;
  EXPECT_THAT(rows("a.txt", text), ElementsAre("a[b$]", "d[e$]"));
  EXPECT_THAT(rows("a.txt", text + "f"), ElementsAre("a[b$]"));
}

TEST_F(Data, DocumentsHaveTheLimitOfARow) {
  const std::string line = std::string(kMaxRowBytes / 2, 'a') + "\n";
  EXPECT_THAT(loading("a.md", line + line), refuses("32 MiB; use --split-by paragraph"));
  settings.options.split_by = SplitBy::Paragraph;
  EXPECT_THAT(loading("a.md", line + line), refuses("line 1: the paragraph is longer"));
}

TEST_F(Data, APromptHasOneSource) {
  settings.options.prompt_column = "q";
  settings.options.prompt_template = "{q}";
  EXPECT_THAT(loading("a.csv", "q,a\n1,2"), refuses("no effect with --prompt-template"));
}

TEST_F(Data, EachLineOfPlainTextIsARow) {
  EXPECT_THAT(rows("a.txt", "Text, or so\r\n\r\n {so}, yes\n"),
              ElementsAre("T[ext, or so$]", " [{so}, yes$]"));
  EXPECT_THAT(said.notices, ElementsAre(HasSubstr("2 rows of plain text")));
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
    settings.options.skip_bad_rows = false;
    EXPECT_THAT(loading("a.csv", text), AllOf(refuses("a.csv, line 4: "), refuses(cause)));
    settings.options.skip_bad_rows = true;
    EXPECT_THAT(rows("a.csv", text), ElementsAre("u:1\n2$a:[x$]", "u:3$a:[y$]", "u:4$a:[z$]"));
  }
}

TEST_F(Data, FilesThatCannotBeReadAreRefusedEvenWhenSkipping) {
  settings.options.skip_bad_rows = true;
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

TEST_F(Data, RowsInMemoryAreReadWhateverTheirNameSays) {
  const auto in_memory = [this](const std::string& name, const std::string& text) {
    settings.options.path = name;
    settings.options.contents = std::make_shared<const std::string>(text);
    return Dataset::load(settings, source(), said);
  };
  std::string text;
  for (int row = 0; row < 20000; ++row) text += fmt::format("{{\"text\": \"é{}\"}}\n", row);
  const std::uint64_t fingerprint = load("a.jsonl", text).fingerprint();
  settings.options.encoding = "latin1";
  settings.options.split_by = SplitBy::File;
  for (const std::string name : {"rows", "-", "hf:a/b", "*.csv", ".", "a.md", ""}) {
    EXPECT_EQ(in_memory(name, "{\"text\": \"ab\"}").rows(), 1) << name;
    EXPECT_TRUE(data_paths(settings.options).empty());
  }
  EXPECT_EQ(in_memory("rows", text).fingerprint(), fingerprint);
  EXPECT_THAT([&] { in_memory("rows", text + "[1]\n"); }, refuses("rows, row 20001: "));
  EXPECT_THAT([&] { in_memory("rows", ""); }, refuses("rows is empty"));
}

TEST(SpillFile, NeedsNoFolderUntilItIsLarge) {
  const TempFolder folder;
  const char* before = std::getenv("TMPDIR");
  const std::string saved = before != nullptr ? before : "";
  ::setenv("TMPDIR", (folder.path() / "later").c_str(), 1);
  constexpr std::uint32_t kFitting = 64;
  const auto entry = [](std::uint32_t index) {
    return std::vector<std::uint32_t>(SpillFile::kMaxWordsInMemory / kFitting, index);
  };
  SpillFile file;
  for (std::uint32_t i = 0; i < kFitting; ++i) file.append(entry(i));
  EXPECT_EQ(file.read(3), entry(3));
  EXPECT_THROW(file.append(entry(kFitting)), Error);
  make_folder(folder.path() / "later");
  for (std::uint32_t i = kFitting; i < kFitting + 5; ++i) file.append(entry(i));
  for (std::uint32_t i = 0; i < kFitting + 5; ++i) EXPECT_EQ(file.read(i), entry(i));
  before != nullptr ? ::setenv("TMPDIR", saved.c_str(), 1) : ::unsetenv("TMPDIR");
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

}  // namespace
}  // namespace graft::testing
