#include "grammar/grammar.h"

#include <fmt/core.h>

#include <algorithm>
#include <regex>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "grammar/constraint.h"
#include "support/helpers.h"
#include "tokenizer/pipeline/spec.h"

namespace graft {
namespace {

using ::testing::ElementsAre;
using testing::refuses;

constexpr TokenId kEndToken = 256;
constexpr TokenId kSpecial = 257;
constexpr TokenId kAdded = 258;

// Each byte's id is its value.
Tokenizer byte_tokenizer() {
  TokenizerSpec spec;
  for (int byte = 0; byte < 256; ++byte) {
    spec.model.tokens.push_back(fmt::format("<0x{:02X}>", byte));
  }
  spec.added_tokens = {
      {.text = "<e>", .special = true}, {.text = "<s>", .special = true}, {.text = "<a>"}};
  spec.decoder.bytes = DecoderSpec::Bytes::Fallback;
  return {std::move(spec), "bytes"};
}

Constraint after(const Grammar& grammar, std::string_view text, TokenId end = kEndToken) {
  Constraint constraint(grammar, TokenIndex(byte_tokenizer()), {&end, 1});
  for (const unsigned char byte : text) constraint.accept(byte);
  return constraint;
}

std::vector<TokenId> allowed(Constraint& constraint) {
  std::vector<float> logits(400, 1);
  constraint.mask(logits);
  std::vector<TokenId> ids;
  for (TokenId id = 0; id < std::ssize(logits); ++id) {
    if (logits[id] == 1) ids.push_back(id);
  }
  return ids;
}

std::vector<TokenId> allowed_after(const Grammar& grammar, std::string_view text,
                                   TokenId end = kEndToken) {
  Constraint constraint = after(grammar, text, end);
  return allowed(constraint);
}

Grammar schema(std::string_view text) { return Grammar::json_schema(parse_json(text, "schema")); }

std::string repeated(std::string_view text, int count) {
  std::string result;
  while (count-- > 0) result += text;
  return result;
}

void expect_same_texts(const Grammar& grammar, const char* pattern) {
  const std::regex reference(pattern);
  for (std::vector<std::string> texts{""}; !texts.empty();) {
    const std::string text = std::move(texts.back());
    texts.pop_back();
    EXPECT_EQ(grammar.matches(text), std::regex_match(text, reference)) << pattern << ": " << text;
    if (text.size() < 7) texts.insert(texts.end(), {text + 'a', text + 'b'});
  }
}

TEST(Grammar, CombinesAsRegularExpressionsDo) {
  const Grammar a = Grammar::literal("a");
  const Grammar ab = Grammar::literal("ab");
  const Grammar perhaps_b = Grammar::repeat(Grammar::literal("b"), 0, 1);
  expect_same_texts(Grammar::sequence({}), "");
  expect_same_texts(Grammar::sequence({a, Grammar::choice({})}), "c");
  expect_same_texts(Grammar::sequence({perhaps_b, perhaps_b, a, perhaps_b}), "b?b?ab?");
  expect_same_texts(Grammar::repeat(Grammar::choice({a, ab}), 2, 4), "(a|ab){2,4}");
  expect_same_texts(Grammar::repeat(Grammar::repeat(ab, 1, {}), 2, {}), "(ab){2,}");
  expect_same_texts(Grammar::repeat(Grammar::choice({a, perhaps_b}), 3, 5), "[ab]{0,5}");
  expect_same_texts(Grammar::repeat(perhaps_b, 2'000'000'000, {}), "b*");
  expect_same_texts(Grammar::sequence({Grammar::text_through("aab"), perhaps_b}),
                    "((?!aab).)*aabb?");
}

TEST(Grammar, FreeTextIsUtf8) {
  const Grammar grammar = Grammar::text_through("é");
  EXPECT_TRUE(grammar.matches("\n\"\\è😀é"));
  for (const char* bad : {"\xC0\x80", "\xE0\x9F\xBF", "\xED\xA0\x80", "\xF0\x8F\xBF\xBF",
                          "\xF4\x90\x80\x80", "\x80", "\xE4\xB8"}) {
    EXPECT_FALSE(grammar.matches(std::string(bad) + "é"));
  }
}

TEST(Grammar, JsonObjectIsAnyObject) {
  const Grammar grammar = Grammar::json_object();
  EXPECT_TRUE(grammar.matches("{\n  \"a\": [1.5e3, {}, null],\n  \"\": \"\\ud83d\\ude00\"\n}"));
  for (const char* bad : {"[]", " {}", "{} ", "{  }", R"({"a":1,})", R"({"a":1e999})"}) {
    EXPECT_FALSE(grammar.matches(bad)) << bad;
  }
}

TEST(Grammar, AmbiguityAndDepthAreCheap) {
  const Grammar grammar = schema(R"({"type": "array", "anyOf": [
      {"items": {"$ref": "#"}, "maxItems": 1}, {"items": {"$ref": "#"}, "maxItems": 2}]})");
  // Deep enough for the matcher to renumber its states on the way.
  const std::string open(3000, '[');
  const std::string close(2999, ']');
  EXPECT_TRUE(grammar.matches(open + close + ",[]]"));
  EXPECT_FALSE(grammar.matches(open + close + ",[],[]]"));
}

TEST(Constraint, EndsOnlyWhereTheTextIsComplete) {
  const Grammar grammar = Grammar::repeat(Grammar::literal("é"), 1, 2);
  EXPECT_THAT(allowed_after(grammar, ""), ElementsAre(0xC3));
  EXPECT_THAT(allowed_after(grammar, "\xC3"), ElementsAre(0xA9));
  EXPECT_THAT(allowed_after(grammar, "é"), ElementsAre(0xC3, kEndToken));
  EXPECT_THAT(allowed_after(grammar, "éé"), ElementsAre(kEndToken));
}

TEST(Constraint, SpecialAndEndTokensAreNeverText) {
  const Grammar tags =
      Grammar::choice({Grammar::literal("<e>"), Grammar::literal("<s>"), Grammar::literal("<a>")});
  EXPECT_TRUE(byte_tokenizer().is_special(kSpecial));
  EXPECT_THAT(allowed_after(tags, ""), ElementsAre('<', kAdded));
  EXPECT_THAT(allowed_after(tags, "", kAdded), ElementsAre('<'));
}

TEST(Constraint, FailsIfNoTokenMayCome) {
  EXPECT_THAT([] { allowed_after(Grammar::choice({}), ""); }, refuses("no token"));
  EXPECT_THAT([] { allowed_after(Grammar::literal("a"), "", 'a'); }, refuses("no token"));
  EXPECT_THROW(after(Grammar::literal("a"), "b"), Error);
}

TEST(Constraint, CountsThroughALongString) {
  const Grammar grammar = schema(R"({"type": "string", "minLength": 599, "maxLength": 600})");
  Constraint constraint = after(grammar, "\"");
  for (int length = 0; length < 600; ++length) {
    const std::vector<TokenId> ids = allowed(constraint);
    ASSERT_EQ(std::ranges::count(ids, '"'), length == 599) << length;
    ASSERT_EQ(std::ranges::count(ids, kAdded), length <= 597) << length;
    for (const unsigned char byte : std::string_view(R"(\ud83d\ude00)")) constraint.accept(byte);
  }
  EXPECT_THAT(allowed(constraint), ElementsAre('"'));
}

TEST(Schema, TakesHugeCounts) {
  EXPECT_TRUE(schema(R"({"maxLength": 1e30})").matches("\"a\""));
  EXPECT_TRUE(schema(R"({"maxItems": 18446744073709551615})").matches("[1,2]"));
  EXPECT_FALSE(schema(R"({"minItems": 4000000000})").matches("[1,2]"));
  EXPECT_FALSE(schema(R"({"minLength": 4000000000})").matches("\"a\""));
}

TEST(Schema, RefusalsNameTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"properties": {"a": {"not": {}}}})", "'not' at #/properties/a is not supported"},
      {R"({"anyOf": [{}, {"uniqueItems": true}]})", "'uniqueItems' at #/anyOf/1"},
      {R"({"$ref": "#/$defs/a", "$defs": {"a": {"if": {}}}})", "'if' at #/$defs/a"},
      {R"({"propertyNames": {"maxLength": 1}})", "'propertyNames' at #"},
      {R"({"items": {"format": "regex"}})", "'format' at #/items: 'regex' is not supported"},
      {R"({"multipleOf": 0.5})", "'multipleOf' at #: it must be a whole number"},
      {R"({"multipleOf": 1001})", "limit of 1000"},
      {R"({"type": "text"})", "'type' at #: it must be"},
      {R"({"required": true})", "'required' at #: it must be a list"},
      {R"({"minLength": -1})", "'minLength' at #"},
      {R"({"items": 3})", "#/items must be an object or a boolean"},
      {R"({"pattern": "(?=a)b"})", "'pattern' at #: lookaround"},
      {R"({"pattern": "(a)\\1"})", "\\1 is not supported"},
      {R"({"pattern": "[a"})", "ends too early"},
      {R"({"pattern": "a++"})", "nothing to repeat"},
      {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", "options 0 and 1"},
      {R"({"oneOf": [{"const": 1}, {"const": 2}, {"const": 1.0}]})", "options 0 and 2"},
      {R"({"type": "object", "oneOf": [{"properties": {"k": {"const": 1}}},
                                       {"properties": {"k": {"const": 2}}}]})",
       "'oneOf' at #"},
      {R"({"$ref": "other.json"})", "into the same schema"},
      {R"({"$ref": "#/$defs/a"})", "nothing at #/$defs/a"},
      {R"({"items": {"$id": "inner", "items": {"$ref": "#"}}})", "'$id'"},
      {R"({"anyOf": [{"type": "null"}, {"$ref": "#"}]})", "its own '$ref'"}};
  for (const auto& one : cases) {
    EXPECT_THAT([&] { schema(one.first); }, refuses(one.second)) << one.first;
  }
}

TEST(Schema, RefusesWhatNothingSatisfies) {
  for (const char* text :
       {"false", R"({"enum": []})", R"({"type": "string", "const": 1})",
        R"({"type": "integer", "minimum": 0.1, "maximum": 0.9})",
        R"({"type": "number", "exclusiveMinimum": 1, "maximum": 1})",
        R"({"type": "string", "pattern": "^(aa)+$", "minLength": 3, "maxLength": 3})",
        R"({"type": "array", "items": false, "minItems": 1})",
        R"({"type": "object", "required": ["a"], "additionalProperties": false})",
        R"({"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}})"}) {
    EXPECT_THAT([&] { schema(text); }, refuses("satisfies the schema")) << text;
  }
}

// Definitions that each use the next one through `keyword`, twice.
std::string doubling_chain(std::string_view keyword, int length) {
  std::string text = R"({"$ref": "#/d/0", "d": [)";
  for (int i = 1; i <= length; ++i) {
    text +=
        fmt::format(R"({{"{0}": [{{"$ref": "#/d/{1}"}}, {{"$ref": "#/d/{1}"}}]}},)", keyword, i);
  }
  return text + "{}]}";
}

TEST(Schema, RefusesWhatIsBeyondTheLimits) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"enum": [)" + repeated("0,", 100'000) + "0]}", "over 100000 values"},
      {R"({"anyOf": [)" + repeated("{},", 10'000) + "{}]}", "over 10000 schemas"},
      {R"({"title": ")" + std::string(1 << 20, 'a') + "\"}", "over 1 MiB"},
      {R"({"pattern": ")" + std::string(1000, '(') + "\"}", "nested over 64"},
      {R"({"pattern": "a[ab]{30}$"})", "too complex"},
      {R"({"pattern": "((a{999}){999}){999}"})", "too complex"},
      {R"({"pattern": "a", "minLength": 1000000000})", "too complex"},
      {doubling_chain("allOf", 30), "too complex"},
      {doubling_chain("anyOf", 1000), "chain of over 64"}};
  for (const auto& one : cases) {
    EXPECT_THAT([&] { schema(one.first); }, refuses(one.second)) << one.first.substr(0, 50);
  }
}

}  // namespace
}  // namespace graft
