#include "base/json.h"

#include "support/helpers.h"

namespace graft {
namespace {

using testing::refuses;

std::string rewritten(std::string_view text) { return dump_json(parse_json(text, "a.json")); }

auto parsing(const std::string& text) {
  return [text] { parse_json(text, "a.json"); };
}

TEST(ParseJson, KeepsKeyOrderAndEveryKindOfValue) {
  const std::string text =
      R"({"z":[1,-2,0.5,true,null,[],{}],"a":{"é":"\n"},"m":18446744073709551615})";
  EXPECT_EQ(rewritten(text), text);
}

TEST(ParseJson, ARepeatedKeyKeepsItsFirstPlaceAndLastValue) {
  EXPECT_EQ(rewritten(R"({"a":1,"b":2,"a":3})"), R"({"a":3,"b":2})");
}

TEST(ParseJson, RepeatedKeysOfLargeObjectsDoTheSame) {
  std::string others;
  for (int count = 0; count < 20; ++count) {
    others += R"(,"k)" + std::to_string(count) + R"(":[0])";
    EXPECT_EQ(rewritten(R"({"a":1)" + others + R"(,"a":{"a":2}})"),
              R"({"a":{"a":2})" + others + "}");
  }
}

TEST(ParseJson, LimitsNesting) {
  const auto nested = [](std::size_t depth) {
    return std::string(depth, '[') + std::string(depth, ']');
  };
  EXPECT_EQ(rewritten(nested(kMaxJsonDepth)), nested(kMaxJsonDepth));
  EXPECT_THAT(parsing(nested(kMaxJsonDepth + 1)), refuses("limit of 128 levels"));
  EXPECT_THAT(parsing(std::string(1'000'000, '[')), refuses("limit of 128 levels"));
}

TEST(ParseJson, RefusesMalformedText) {
  for (const char* text : {"", "{", "[1,]", "{} {}", "1e999", "\"\xff\"", R"("\ud800")"}) {
    EXPECT_THAT(parsing(text), refuses("a.json: not valid JSON")) << text;
  }
  EXPECT_THAT(parsing("{\n\"a\" 1}"), refuses("line 2"));
}

TEST(ReadJsonObject, SkipsAByteOrderMarkAndWantsAnObject) {
  const testing::TempFolder folder;
  EXPECT_EQ(dump_json(read_json_object(folder.write("a", "\xef\xbb\xbf{}"))), "{}");
  EXPECT_THAT([&] { read_json_object(folder.write("a", "[]")); }, refuses("found array"));
}

TEST(DumpJson, ReplacesBytesThatAreNotUtf8) { EXPECT_EQ(dump_json("a\xff"), "\"a\uFFFD\""); }

}  // namespace
}  // namespace graft
