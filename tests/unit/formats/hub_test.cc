// What needs a server is in tests/reference/test_hub.py.
#include "formats/hub.h"

#include "formats/hub_cache.h"
#include "formats/hub_listing.h"
#include "formats/model_files.h"
#include "support/helpers.h"

namespace graft {
namespace {

using ::testing::ElementsAre;
using testing::refuses;
using testing::TempFolder;

auto locating(const std::string& name) {
  return [name] {
    Reporter reporter;
    locate_model(name, ModelFiles::All, reporter);
  };
}

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

TEST(LocateModel, ReturnsALocalFolderAsItIs) {
  const TempFolder folder;
  Reporter reporter;
  EXPECT_EQ(locate_model(folder.path(), ModelFiles::All, reporter), folder.path());
}

TEST(LocateModel, RefusesWhatIsNeitherAPathNorAHubName) {
  for (const char* name : {"", "no-such", "./no-such", "../no-such", "/no/such", "no/such/path",
                           "no/such/", "no--such/name", "no-such/..", "no such/name"}) {
    EXPECT_THAT(locating(name), refuses("a model is a folder, or a hub name")) << name;
  }
}

TEST(LocateModel, ReturnsALocalGgufFileAsItIs) {
  const TempFolder folder;
  Reporter reporter;
  const Path file = folder.write("org:tiny.GGUF", "GGUF");
  EXPECT_EQ(locate_model(file, ModelFiles::All, reporter), file);
}

TEST(SelectSettingsFiles, TakesOlderTokenizerFilesOnlyWithoutTokenizerJson) {
  std::vector<std::string> names = {"README.md", "config.json", "onnx/config.json", "vocab.json"};
  EXPECT_THAT(select_settings_files(names), ElementsAre("config.json", "vocab.json"));
  names.emplace_back("tokenizer.json");
  EXPECT_THAT(select_settings_files(names), ElementsAre("config.json", "tokenizer.json"));
}

TEST(HubListing, RefusesAnswersOfAnotherShape) {
  for (const char* answer : {"<html>", "{}", R"([{"type":"file","size":-1}])"}) {
    EXPECT_THROW(parse_listing(answer, "url"), Error) << answer;
  }
  for (const char* answer : {"[]", R"({"sha":7})", R"({"sha":"../main"})"}) {
    EXPECT_THROW(parse_commit(answer, "url"), Error) << answer;
  }
}

TEST(HubListing, ADamagedCopyCountsAsNone) {
  const TempFolder folder;
  for (const char* text :
       {"", "{}", R"({"format_version":1,"files":[]})", R"({"format_version":2,"files":{}})",
        R"({"format_version":1,"files":{"a":{"size":1,"blob_id":"**"}}})"}) {
    EXPECT_FALSE(read_listing(folder.write("listing", text))) << text;
  }
}

TEST(PartialBlob, ContinuesAcrossOwnersAndChecksBothKindsOfHash) {
  // From `printf abc | git hash-object --stdin` and `printf abc | sha256sum`.
  const std::string git_hash = "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f";
  const std::string sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
  for (const HubFile& file : {HubFile{3, git_hash}, HubFile{3, git_hash, sha256}}) {
    const TempFolder folder;
    const Path path = folder.path() / "blob";
    PartialBlob(path, file).write(0, bytes_of("ab"));
    PartialBlob blob(path, file);
    ASSERT_EQ(blob.size(), 2U);
    blob.write(2, bytes_of("x"));
    EXPECT_FALSE(blob.finish());
    EXPECT_FALSE(exists(path));
    blob.write(0, bytes_of("xy"));
    blob.write(0, bytes_of("abc"));
    EXPECT_TRUE(blob.finish());
    EXPECT_EQ(read_file(path, 3), "abc");
  }
}

}  // namespace
}  // namespace graft
