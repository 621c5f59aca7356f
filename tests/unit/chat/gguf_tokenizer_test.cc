#include "tokenizer/gguf/tokenizer.h"

#include <bit>
#include <limits>

#include "support/helpers.h"
#include "tokenizer/gguf/vocabulary.h"

namespace graft {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::Pair;
using testing::refuses;
using testing::TempFolder;

using Texts = std::vector<std::string>;

// A GGUF file without tensors, whose numbers are all of four bytes.
std::string file_of(const GgufMetadata& metadata) {
  std::string bytes = "GGUF";
  const auto put = [&](std::uint64_t number, int size) {
    for (int i = 0; i < size; ++i) bytes += static_cast<char>(number >> 8 * i);
  };
  const auto put_text = [&](const std::string& text) {
    put(text.size(), 8);
    bytes += text;
  };
  put(3, 4);
  put(0, 8);
  put(metadata.size(), 8);
  for (const auto& [key, value] : metadata) {
    put_text(key);
    if (value.is_array) put(9, 4);
    put(static_cast<std::uint64_t>(value.type), 4);
    if (value.is_array) put(value.integers.size() + value.reals.size() + value.texts.size(), 8);
    for (const std::int64_t number : value.integers)
      put(number, value.type == GgufType::Bool ? 1 : 4);
    for (const double real : value.reals)
      put(std::bit_cast<std::uint32_t>(static_cast<float>(real)), 4);
    for (const std::string& text : value.texts) put_text(text);
  }
  return bytes;
}

GgufValue types(std::vector<std::int64_t> values) {
  return GgufValue::array(GgufType::I32, std::move(values));
}

// `changes` has its keys without "tokenizer.ggml.".
TextAssets load(GgufMetadata changes, const char* model = "llama") {
  changes.insert({{"model", GgufValue::text(model)},
                  {"pre", GgufValue::text("gpt-2")},
                  {"tokens", GgufValue::array(Texts{"<unk>", "<s>", "</s>", "a", "b", "ab", "ba"})},
                  {"token_type", types({2, 3, 3, 1, 1, 1, 1})},
                  {"scores", GgufValue::array(std::vector<float>{0, 0, 0, -3, -4, -2, -1})},
                  {"merges", GgufValue::array(Texts{"a b", "b a"})},
                  {"add_space_prefix", GgufValue::flag(false)}});
  GgufMetadata metadata;
  for (const auto& [key, value] : changes) metadata["tokenizer.ggml." + key] = value;
  const TempFolder folder;
  return load_text_assets(folder.write("m.gguf", file_of(metadata)));
}

auto loading(const std::string& key, const GgufValue& value, const char* model = "llama") {
  return [=] { load({{key, value}}, model); };
}

GgufValue tokens_ending_in(const std::string& last) {
  return GgufValue::array(Texts{"<unk>", "<s>", "</s>", "a", "b", "ab", last});
}

TEST(GgufTokenizer, MergesPiecesByScoreAndOthersByRank) {
  EXPECT_THAT(load({}).tokenizer.encode("aba", {.add_special_tokens = true}), ElementsAre(1, 3, 6));
  EXPECT_THAT(load({{"scores", types({0, 0, 0, -3, -4, -2, -1})}}).tokenizer.encode("aba"),
              ElementsAre(3, 6));
  EXPECT_THAT(load({}, "gpt2").tokenizer.encode("aba", {.add_special_tokens = true}),
              ElementsAre(5, 3));
}

TEST(GgufTokenizer, RefusesOtherKindsByName) {
  EXPECT_THAT([] { load({}, "t5"); }, refuses("\"t5\", which is not supported"));
  EXPECT_THAT([] { load({}, "none"); }, refuses("m.gguf has no tokenizer"));
  EXPECT_THAT(loading("pre", GgufValue::text("default"), "gpt2"), refuses("does not say how"));
  EXPECT_THAT(loading("normalizer.lowercase", GgufValue::flag(true)), refuses("lowercase"));
}

TEST(GgufTokenizer, RefusesListsThatDoNotAgree) {
  EXPECT_THAT(loading("token_type", types({1, 1})), refuses("has 2 values for 7 tokens"));
  EXPECT_THAT(loading("scores", GgufValue::array(std::vector<float>(8))),
              refuses("scores' has 8 values for 7 tokens"));
  EXPECT_THAT(loading("tokens", types({1})), refuses("must hold strings"));
  EXPECT_THAT(loading("tokens", GgufValue::array(Texts{})), refuses("from 1 to 1048576 tokens"));
  EXPECT_THAT(loading("merges", GgufValue::array(Texts{}), "gpt2"), refuses("merges"));
}

TEST(GgufTokenizer, RefusesBrokenTokens) {
  for (const char* model : {"llama", "gpt2", "gemma4"}) {
    EXPECT_THAT(loading("tokens", tokens_ending_in("\xFF"), model),
                refuses("token 6 is not UTF-8"));
    EXPECT_THAT(loading("tokens", tokens_ending_in("a"), model),
                refuses("m.gguf: the token 'a' has two ids, 3 and 6"));
  }
  const auto added_twice = [] {
    load({{"tokens", GgufValue::array(Texts{"a", "b", "ab", "ba", "<s>", "<s>", "</s>"})},
          {"token_type", types({1, 1, 1, 1, 3, 3, 3})}},
         "gpt2");
  };
  EXPECT_THAT(added_twice, refuses("m.gguf: the token '<s>' has two ids, 4 and 5"));
  EXPECT_THAT(loading("token_type", types({2, 3, 3, 1, 1, 1, 7})), refuses("the unknown type 7"));
  const std::vector<float> scores(7, std::numeric_limits<float>::quiet_NaN());
  EXPECT_THAT(loading("scores", GgufValue::array(scores)), refuses("not a number"));
  EXPECT_THAT(loading("tokens", tokens_ending_in(std::string(20000, 'a'))), refuses("too long"));
}

TEST(GgufTokenizer, RefusesBrokenMerges) {
  const auto merging = [](const char* merge) {
    return loading("merges", GgufValue::array(Texts{"a b", merge}), "gpt2");
  };
  EXPECT_THAT(merging("a c"), refuses("m.gguf: merge 1 needs the token 'c'"));
  EXPECT_THAT(merging("a a"), refuses("merge 1 needs the token 'aa'"));
  EXPECT_THAT(merging("a "), refuses("merge 1 needs the token ''"));
  EXPECT_THAT(merging("ab"), refuses("merge 1 is not two tokens"));
  EXPECT_THAT(merging("a \xFF"), refuses("merge 1 is not two tokens"));
}

TEST(GgufTokenizer, RefusesAnIdOutOfRangeOnlyWhereItIsNeeded) {
  const GgufValue beyond = GgufValue::u32(7);
  EXPECT_EQ(load({{"padding_token_id", beyond}}).named_tokens.count("pad_token"), 0);
  EXPECT_EQ(load({{"eos_token_id", beyond}}).eos, std::nullopt);
  const auto with_begin = [&] {
    load({{"bos_token_id", beyond}, {"add_bos_token", GgufValue::flag(true)}});
  };
  EXPECT_THAT(with_begin, refuses("'tokenizer.ggml.bos_token_id' is 7"));
}

TEST(GgufTokenizer, PaddingIsNoToken) {
  const TextAssets assets = load({{"tokens", tokens_ending_in("[PAD6]")},
                                  {"token_type", types({2, 3, 3, 1, 1, 1, 4})},
                                  {"eos_token_id", GgufValue::u32(6)}});
  EXPECT_EQ(assets.tokenizer.size(), 6);
  EXPECT_EQ(assets.eos, std::nullopt);
  EXPECT_THAT(assets.end_tokens, ElementsAre(2));
}

TEST(GgufTokenizer, EndOfAMessageIsNotTheEndOfATurn) {
  const auto ends = [](const char* other) {
    const Texts tokens = {"<|end|>", "<|call|>", other, "a", "b", "ab", "ba"};
    return load({{"tokens", GgufValue::array(tokens)}}, "gpt2").end_tokens;
  };
  EXPECT_THAT(ends("<|return|>"), ElementsAre(1, 2));
  EXPECT_THAT(ends("<|other|>"), ElementsAre(0, 1));
}

TEST(GgufTemplates, AreReplacedAndReadWithoutAVocabulary) {
  GgufMetadata metadata;
  set_gguf_templates({{"default", "A"}, {"tool use", "B"}}, metadata);
  const TempFolder folder;
  const Path file = folder.write("adapter.gguf", file_of(metadata));
  EXPECT_FALSE(has_tokenizer(file));
  EXPECT_THAT(load_templates(file), ElementsAre(Pair("default", "A"), Pair("tool_use", "B")));
  set_gguf_templates({{"default", "\xFF"}}, metadata);
  EXPECT_THAT(metadata, ElementsAre(Key("tokenizer.chat_template")));
  EXPECT_THAT([&] { load_templates(folder.write("bad.gguf", file_of(metadata))); },
              refuses("bad.gguf: a chat template is not UTF-8"));
  set_gguf_templates({}, metadata);
  EXPECT_THAT(metadata, IsEmpty());
  const TemplateSet alike = {{"a-b", "A"}, {"a_b", "B"}};
  EXPECT_THAT([&] { set_gguf_templates(alike, metadata); }, refuses("the name 'a_b'"));
}

}  // namespace
}  // namespace graft
