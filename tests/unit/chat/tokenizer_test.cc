#include "tokenizer/tokenizer.h"

#include <fmt/core.h>
#include <rapidcheck.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "support/helpers.h"
#include "tokenizer/pipeline/spec.h"

namespace graft {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using testing::refuses;
using Ids = std::vector<TokenId>;

constexpr TokenId kEnd = 256;

// Each byte's id is its value, and <e> is 256.
TokenizerSpec byte_spec(bool normalized_end = false) {
  TokenizerSpec spec;
  for (int byte = 0; byte < 256; ++byte)
    spec.model.tokens.push_back(fmt::format("<0x{:02X}>", byte));
  spec.model.byte_fallback = true;
  spec.added_tokens = {{.text = "<e>", .special = true, .normalized = normalized_end}};
  spec.decoder.bytes = DecoderSpec::Bytes::Fallback;
  return spec;
}

Tokenizer with_section(const std::string& section) {
  return Tokenizer::from_json(
      R"({"model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}, )" + section + "}",
      "tokenizer.json");
}

std::string split_section(const std::string& pattern) {
  return R"("pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")" +
         pattern + R"("}})";
}

// BPE by its definition: the earliest merge that applies, at its leftmost place, until none does.
std::vector<std::string> merge_plainly(const BpeSpec& spec, const std::string& word) {
  std::vector<std::string> parts;
  for (const char letter : word) parts.emplace_back(1, letter);
  for (std::size_t rank = 0; rank < spec.merges.size();) {
    const auto place = std::adjacent_find(parts.begin(), parts.end(), [&](auto& a, auto& b) {
      return spec.merges[rank] == std::pair(a, b);
    });
    rank = place == parts.end() ? rank + 1 : 0;
    if (place == parts.end()) continue;
    *place += place[1];
    parts.erase(place + 1);
  }
  return parts;
}

TEST(Tokenizer, MergesAsThePlainLoopDoes) {
  EXPECT_TRUE(rc::check([] {
    TokenizerSpec spec;
    std::vector<std::string>& tokens = spec.model.tokens;
    auto& merges = spec.model.merges;
    tokens = {"a", "b", "c"};
    for (int i = 0; i < 12; ++i) {
      const std::pair merge(*rc::gen::elementOf(tokens), *rc::gen::elementOf(tokens));
      if (std::count(merges.begin(), merges.end(), merge) > 0) continue;
      merges.insert(i % 3 == 0 ? merges.begin() : merges.end(), merge);
      const std::string joined = merge.first + merge.second;
      if (std::count(tokens.begin(), tokens.end(), joined) == 0) tokens.push_back(joined);
    }
    const Tokenizer tokenizer(spec, "test");
    std::vector<std::string> words = tokens;
    words.push_back(*rc::gen::container<std::string>(rc::gen::element('a', 'b', 'c')));
    words.insert(words.end(), tokens.begin(), tokens.end());  // Again, now that they are known.
    for (const std::string& word : words) {
      std::vector<std::string> parts;
      for (const TokenId id : tokenizer.encode(word)) parts.push_back(tokens.at(id));
      RC_ASSERT(parts == merge_plainly(spec.model, word));
    }
  }));
}

TEST(Tokenizer, MergesAMillionLetterWord) {
  TokenizerSpec spec;
  spec.model = {.tokens = {"a", "aa", "aaaa"}, .merges = {{"a", "a"}, {"aa", "aa"}}};
  Ids expected(250'000, 2);
  expected.insert(expected.end(), {1, 0});
  EXPECT_EQ(Tokenizer(spec, "test").encode(std::string(1'000'003, 'a')), expected);
}

TEST(Tokenizer, OrdersALongRunOfMarks) {
  TokenizerSpec spec = byte_spec();
  spec.normalizer = {UnicodeForm{}};
  std::string text;
  std::string below;
  std::string above;
  for (int i = 0; i < 50'000; ++i) {
    text += "\u0301\u0323";
    below += "\u0323";
    above += "\u0301";
  }
  const Tokenizer tokenizer(spec, "test");
  EXPECT_TRUE(tokenizer.decode(tokenizer.encode(text), false) == below + above);
}

TEST(Tokenizer, KeepsASpecialTokenInALiteralRangeAsText) {
  const Tokenizer tokenizer(byte_spec(), "test");
  const auto encode = [&](std::vector<TextRange> literal) {
    return tokenizer.encode("<e><e><e>", {.literal = literal});
  };
  EXPECT_THAT(encode({}), ElementsAre(kEnd, kEnd, kEnd));
  EXPECT_THAT(encode({{1, 1}}), ElementsAre(kEnd, kEnd, kEnd));
  EXPECT_THAT(encode({{3, 6}}), ElementsAre(kEnd, '<', 'e', '>', kEnd));
  EXPECT_THAT(encode({{0, 1}, {8, 9}}), ElementsAre('<', 'e', '>', kEnd, '<', 'e', '>'));
}

TEST(Tokenizer, FollowsLiteralRangesThroughTheNormalizer) {
  TokenizerSpec spec = byte_spec(true);
  spec.normalizer = {UnicodeForm{.compatibility = true}, Replace{Regex(" +"), ""}};
  const Tokenizer tokenizer(spec, "test");
  // The user's part is 11 bytes, and spells the token with a full-width bracket and spaces.
  const std::string text = "<e>\uFF1Ce      ><e>";
  const std::array literal = {TextRange{3, 14}};
  EXPECT_THAT(tokenizer.encode(text), ElementsAre(kEnd, kEnd, kEnd));
  EXPECT_THAT(tokenizer.encode(text, {.literal = literal}), ElementsAre(kEnd, '<', 'e', '>', kEnd));
  EXPECT_THAT(tokenizer.find_special(text),
              ElementsAre(FieldsAre(0, 3), FieldsAre(3, 14), FieldsAre(14, 17)));
}

TEST(Tokenizer, LooksUpTokens) {
  const Tokenizer tokenizer =
      with_section(R"("added_tokens": [{"content": "<e>", "special": true}, {"content": "b"}])");
  EXPECT_EQ(tokenizer.size(), 4);
  EXPECT_EQ(tokenizer.find("<e>"), 3);
  EXPECT_EQ(tokenizer.find("ab"), 2);
  EXPECT_EQ(tokenizer.find("c"), std::nullopt);
  EXPECT_EQ(tokenizer.token(3), "<e>");
  EXPECT_TRUE(tokenizer.is_special(3));
  EXPECT_FALSE(tokenizer.is_special(1));
  EXPECT_THAT(tokenizer.find_special("b<e>"), ElementsAre(FieldsAre(1, 4)));
  EXPECT_EQ(tokenizer.decode(Ids{-100, 2, 4}, false), "ab");
}

TEST(StreamDecoder, HoldsBackAnUnfinishedCharacter) {
  TokenizerSpec spec;
  spec.model.tokens = {"a\u00C3", "\u00A9"};
  spec.decoder.bytes = DecoderSpec::Bytes::Alphabet;
  StreamDecoder decoder(Tokenizer(spec, "test"), false);
  EXPECT_EQ(decoder.push(0), "a");
  EXPECT_EQ(decoder.push(1), "\u00E9");
  EXPECT_EQ(decoder.push(0), "a");
  EXPECT_EQ(decoder.finish(), "\uFFFD");
}

TEST(StreamDecoder, ContinuesItsContextWithoutRepeatingIt) {
  TokenizerSpec spec = byte_spec();
  spec.model.tokens.emplace_back(" word");
  spec.decoder.strip = " ";
  spec.decoder.strip_count = 1;
  const Tokenizer tokenizer(spec, "test");
  EXPECT_EQ(StreamDecoder(tokenizer, true).push(256), "word");
  EXPECT_EQ(StreamDecoder(tokenizer, true, Ids{256}).push(256), " word");
  EXPECT_EQ(StreamDecoder(tokenizer, true, Ids{'\n'}).push(256), " word");
  StreamDecoder mid_character(tokenizer, true, Ids{0xA9, '\n', 0xC3});
  EXPECT_EQ(mid_character.push(0xA9), "");
  EXPECT_EQ(mid_character.finish(), "\u00E9");
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const Tokenizer tokenizer(byte_spec(), "test");
  for (const char* text : {"a\x80", "a\xC0\x80", "a\xE0\x9F\xBF", "a\xED\xA0\x80", "a\xE2\x82",
                           "a\xF0\x8F\xBF\xBF", "a\xF4\x90\x80\x80"}) {
    EXPECT_THAT([&] { tokenizer.encode(text); }, refuses("not UTF-8 at byte 1"));
  }
}

TEST(Tokenizer, GrowsTheRegexStackAndStopsARunawayPattern) {
  std::string text;
  for (int i = 0; i < 50'000; ++i) text += "ab";
  EXPECT_EQ(with_section(split_section("(a|b)+")).encode(text), Ids(50'000, 2));
  const Tokenizer runaway = with_section(split_section("(a|aa)+[bc]"));
  EXPECT_THAT([&] { runaway.encode(std::string(100, 'a')); }, refuses("match limit"));
}

TEST(Tokenizer, StopsANormalizerThatKeepsGrowingTheText) {
  TokenizerSpec spec = byte_spec();
  spec.normalizer.assign(20, Replace{Regex("a"), "aaaa"});
  EXPECT_THAT([&] { Tokenizer(spec, "test").encode("a"); }, refuses("limit of 32 times"));
}

TEST(Tokenizer, RefusesByNameWhatItCannotDo) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("model": {"type": "Unigram"})", "tokenizer.json: model: the type 'Unigram'"},
      {R"("model": {"merges": [], "dropout": 0.1})", "dropout"},
      {R"("model": {"merges": [], "end_of_word_suffix": "</w>"})", "end_of_word_suffix"},
      {R"("model": {"merges": []})", "model is malformed: key 'vocab' not found"},
      {R"("model": {"merges": [], "vocab": {"a": 2000000000}})", "but is 2000000000"},
      {R"("model": {"merges": [], "vocab": {"a": 0, "b": 0}})", "share the id 0"},
      {R"("model": {"merges": [], "vocab": {}, "unk_token": "?"})", "unknown token '?'"},
      {R"("model": {"merges": ["a a"], "vocab": {"a": 0}})", "merge 0 needs the token 'aa'"},
      {R"("model": {"merges": ["a"], "vocab": {"a": 0}})", "not two tokens"},
      {R"("normalizer": {"type": "Precompiled"})", "normalizer: the type 'Precompiled'"},
      {R"("pre_tokenizer": {"type": "Whitespace"})", "pre_tokenizer: the type 'Whitespace'"},
      {R"("post_processor": {"type": "BertProcessing"})", "the type 'BertProcessing'"},
      {R"("decoder": {"type": "WordPiece"})", "decoder: the type 'WordPiece'"},
      {R"("decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0})", "in this place"},
      {R"("added_tokens": [{"content": ")" + std::string(1025, 'x') + R"("}])", "1 to 1024 bytes"},
      {split_section(R"(\\w+)"), R"('\w' in the regular expression)"},
      {split_section(R"(\\p{Han})"), R"('\p{Han}')"},
      {split_section("[a-z&&b]"), "'&&'"},
      {split_section("(?m:.)"), "'(?m'"},
      {split_section("(a"), "is malformed"},
  };
  for (const auto& example : cases) {
    EXPECT_THAT([&] { with_section(example.first); }, refuses(example.second));
  }
}

}  // namespace
}  // namespace graft
