#include "formats/safetensors.h"

#include <fmt/core.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "formats/write_safetensors.h"
#include "support/helpers.h"

namespace graft {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;
using testing::refuses;
using testing::TempFolder;

std::string with_length(std::uint64_t length, std::string_view rest) {
  std::string file(sizeof length, '\0');
  std::memcpy(file.data(), &length, sizeof length);
  return file.append(rest);
}

std::string file_of(const std::string& members, std::size_t data_bytes) {
  return with_length(members.size() + 2, "{" + members + "}" + std::string(data_bytes, '\0'));
}

std::string member(std::string_view name, std::string_view shape, std::string_view offsets,
                   std::string_view type = "F32") {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, type, shape,
                     offsets);
}

Safetensors parse(const std::string& file) {
  return Safetensors::parse(std::as_bytes(std::span(file)), "w.safetensors");
}

auto parsing(const std::string& file) {
  return [file] { parse(file); };
}

TEST(Safetensors, ViewsUnalignedValuesInPlace) {
  const std::string header = "{" + member("a", "2", "0,4", "BF16") + "}";
  ASSERT_EQ(header.size() % 2, 1U);
  const std::string file = with_length(header.size(), header + "\x80\x3f\x20\xc0");
  const StoredTensor tensor = parse(file).get("a");
  EXPECT_THAT(tensor.to_f32(), ElementsAre(1.0F, -2.5F));
  EXPECT_EQ(static_cast<const void*>(tensor.bytes.data()), &file[file.size() - 4]);
}

TEST(Safetensors, ReadsScalarsEmptyTensorsAndMetadata) {
  const std::string file = file_of(
      R"("__metadata__":{"k":"}:\""},)" + member("s", "", "0,4") + "," + member("e", "3,0", "0,0"),
      4);
  const Safetensors tensors = parse(file);
  EXPECT_THAT(tensors.names(), ElementsAre("e", "s"));
  EXPECT_THAT(tensors.get("s").to_f32(), ElementsAre(0.0F));
  EXPECT_THAT(tensors.get("e").shape, ElementsAre(3, 0));
  EXPECT_THAT(tensors.metadata(), ElementsAre(Pair("k", "}:\"")));
  EXPECT_THAT([&] { tensors.get("t"); }, refuses("w.safetensors has no tensor 't'"));
}

TEST(Safetensors, RefusesAnUnsupportedTypeOnlyWhenItIsRead) {
  const std::string file = file_of(member("mask", "3", "0,3", "BOOL"), 3);
  const Safetensors tensors = parse(file);
  EXPECT_THAT(tensors.names(), ::testing::Contains("mask"));
  EXPECT_THAT([&] { tensors.get("mask"); }, refuses("tensor 'mask' is BOOL"));
}

TEST(Safetensors, RefusesEveryTruncation) {
  const std::string file = file_of(member("a", "2", "0,8") + "," + member("b", "1", "8,12"), 12);
  for (std::size_t size = 0; size < file.size(); ++size) {
    EXPECT_THAT(parsing(file.substr(0, size)), refuses("w.safetensors is cut off")) << size;
  }
}

TEST(Safetensors, RefusesInconsistentHeaders) {
  const std::string a = member("a", "2", "0,8");
  const std::vector<std::pair<std::string, std::string>> cases = {
      {file_of(a + "," + member("b", "2", "4,12"), 12), "'a' and 'b' overlap"},
      {file_of(a + "," + member("b", "2", "0,8"), 8), "overlap"},
      {file_of(a + "," + member("b", "1", "12,16"), 16), "4 bytes before tensor 'b'"},
      {file_of(a, 11), "last 3 bytes belong to no tensor"},
      {file_of(a + "," + a, 8), "lists 'a' twice"},
      {file_of(a + "," + member("\\u0061", "2", "0,8"), 8), "lists 'a' twice"},
      {file_of(member("a", "3", "0,8"), 8), "F32 of shape [3] takes 12 bytes"},
      {file_of(member("a", "3", "0,1", "F4"), 1), "takes 1.5 bytes"},
      {file_of(member("a", "4294967296,4294967296", "0,0"), 0), "overflows"},
      {file_of(member("a", "4294967296,4294967296,0", "0,0"), 0), "overflows"},
      {file_of(member("a", "-2", "0,8"), 8), "'shape' must be"},
      {file_of(member("a", "2.0", "0,8"), 8), "'shape' must be"},
      {file_of(member("a", "1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1", "0,4"), 4), "at most 16"},
      {file_of(member("a", "2", "8,0"), 8), "a start and an end"},
      {file_of(member("a", "2", "8"), 8), "a start and an end"},
      {file_of(member("a", "2", "18446744073709551608,0"), 8), "'data_offsets' must be"},
      {file_of(member("a", "2", "9223372036854775799,9223372036854775807"), 8), "is cut off"},
      {file_of(member("a", "2", "0,8", "Q4"), 8), "unknown type 'Q4'"},
      {file_of(R"("a":7)", 0), "tensor 'a' has no 'dtype'"},
      {file_of(R"("__metadata__":{"k":1})", 0), "must map names to strings"},
      {file_of(R"("a":)", 0), "not valid JSON"},
      {with_length(kMaxSafetensorsHeaderBytes + 1, "{}"), "beyond the limit of 100000000"},
      {with_length(UINT64_MAX, "{}"), "beyond the limit"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"},
      {"GGUF\3...........", "is a GGUF file, not safetensors"},
      {"<!DOCTYPE html><html>", "not a safetensors file"},
  };
  for (const auto& [file, message] : cases) EXPECT_THAT(parsing(file), refuses(message));
}

class ShardedModel : public ::testing::Test {
 protected:
  ShardedModel() {
    folder.write("one", file_of(member("a", "1", "0,4") + "," + member("b", "1", "4,8"), 8));
    folder.write("two", file_of(member("c", "3", "0,12"), 12));
  }

  Safetensors open(const std::string& weight_map) const {
    folder.write("model.safetensors.index.json", R"({"weight_map":{)" + weight_map + "}}");
    return Safetensors::open_model(folder.path());
  }

  auto opening(const std::string& weight_map) const {
    return [this, weight_map] { open(weight_map); };
  }

  TempFolder folder;
};

TEST_F(ShardedModel, JoinsItsShards) {
  const Safetensors model = open(R"("a":"one","c":"two","b":"one")");
  EXPECT_THAT(model.names(), ElementsAre("a", "b", "c"));
  EXPECT_THAT(model.get("a").to_f32(), ElementsAre(0));
  EXPECT_THAT(model.get("c").shape, ElementsAre(3));
}

TEST_F(ShardedModel, PrefersASingleFileAsTransformersDoes) {
  folder.write("model.safetensors", file_of(member("z", "1", "0,4"), 4));
  EXPECT_THAT(open(R"("a":"one")").names(), ElementsAre("z"));
}

TEST_F(ShardedModel, RefusesAnIndexThatDisagrees) {
  EXPECT_THAT(opening(R"("a":"one","c":"three")"), refuses("shard three, which is missing"));
  EXPECT_THAT(opening(R"("a":"two","b":"one")"), refuses("'a' in two, which does not hold it"));
  EXPECT_THAT(opening(R"("c":"one")"), refuses("'c' in one, which does not hold it"));
  EXPECT_THAT(opening(""), refuses("expected a 'weight_map'"));
  folder.write("two", file_of(member("c", "1", "0,4") + "," + member("a", "1", "4,8"), 8));
  EXPECT_THAT(opening(R"("a":"one","c":"two")"), refuses("'a' is in both"));
}

TEST_F(ShardedModel, RefusesShardsOutsideItsFolder) {
  const std::string absolute = '"' + (folder.path() / "one").string() + '"';
  for (const char* shard :
       {R"("../one")", R"("x/../../one")", R"("")", R"("one\u0000x")", "7", absolute.c_str()}) {
    EXPECT_THAT(opening(fmt::format(R"("a":{})", shard)), refuses("not a file in the model's"));
  }
}

TEST(Safetensors, SaysWhatAFolderHoldsInPlaceOfWeights) {
  for (const auto& [name, message] : std::vector<std::pair<std::string, std::string>>{
           {"pytorch_model.bin", "call save_pretrained"},
           {"tiny.Q4_0.gguf", "holds GGUF files; name one of them"},
           {"model-00001-of-00002.safetensors", "but no model.safetensors.index.json"},
           {"adapter_config.json", "is an adapter"},
           {"config.json", "has no weights"}}) {
    const TempFolder folder;
    folder.write(name, "{}");
    EXPECT_THAT([&] { Safetensors::open_model(folder.path()); }, refuses(message));
  }
}

TEST(WriteSafetensors, GivesTheSameAlignedBytesInAnyOrder) {
  const TempFolder folder;
  const std::array values = {1.0F, 2.0F, -0.5F};
  std::array tensors = {
      OutputTensor{"a", LazyTensor::of(StoredTensor::of(values, {3})), DType::BF16},
      OutputTensor{"b", LazyTensor::of(StoredTensor::of(values, {1, 3})), DType::F32}};
  write_safetensors(folder.path() / "first", tensors);
  std::swap(tensors[0], tensors[1]);
  write_safetensors(folder.path() / "second", tensors);
  EXPECT_EQ(read_file(folder.path() / "first", 1000), read_file(folder.path() / "second", 1000));

  const Safetensors file = Safetensors::open_file(folder.path() / "first");
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(file.get("b").bytes.data()) % 8, 0U);
  EXPECT_THAT(file.get("a").to_f32(), ElementsAre(1.0F, 2.0F, -0.5F));
  EXPECT_THAT(file.metadata(), ElementsAre(Pair("format", "pt")));
}

TEST(WriteSafetensors, WritesNoTensorsAsAValidFile) {
  const TempFolder folder;
  write_safetensors(folder.path() / "w", {}, {});
  EXPECT_THAT(Safetensors::open_file(folder.path() / "w").names(), IsEmpty());
}

TEST(WriteSafetensors, LeavesTheOldFileWhenAValueDoesNotFit) {
  const TempFolder folder;
  const Path path = folder.write("w", "old");
  const std::array values = {65519.0F, -65520.0F};
  const std::array tensors = {
      OutputTensor{"a", LazyTensor::of(StoredTensor::of(values, {2})), DType::F16}};
  EXPECT_THAT([&] { write_safetensors(path, tensors); }, refuses("-65520, which is too large"));
  EXPECT_EQ(read_file(path, 10), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

}  // namespace
}  // namespace graft
