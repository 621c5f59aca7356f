#include "platform/file.h"

#include <fcntl.h>

#include <utility>

#include "support/helpers.h"

namespace graft {
namespace {

using ::testing::HasSubstr;
using testing::refuses;
using testing::TempFolder;
using ::testing::ThrowsMessage;

auto file_count(const TempFolder& folder) {
  return std::distance(std::filesystem::directory_iterator(folder.path()), {});
}

TEST(ReadFile, ReadsUpToItsLimit) {
  const TempFolder folder;
  const std::string text(200'000, '\0');
  const Path path = folder.write("a", text);
  EXPECT_EQ(read_file(path, text.size()), text);
  EXPECT_THAT([&] { read_file(path, text.size() - 1); }, refuses("limit of 199999 bytes"));
}

TEST(ReadFile, NamesWhatItCannotRead) {
  const TempFolder folder;
  EXPECT_THAT([&] { read_file(folder.path() / "gone", 1); }, refuses("gone: No such file"));
  EXPECT_THAT([&] { read_file(folder.path(), 1); }, refuses("is a folder"));
}

TEST(MappedFile, KeepsItsBytesWhenMovedAndWhenTheFileIsReplaced) {
  const TempFolder folder;
  MappedFile kept(folder.write("empty", ""));
  EXPECT_TRUE(kept.bytes().empty());
  {
    MappedFile first(folder.write("a", "old"));
    const std::byte* address = first.bytes().data();
    kept = std::move(first);
    EXPECT_EQ(kept.bytes().data(), address);
  }
  folder.write("a", "new text");
  ASSERT_EQ(kept.bytes().size(), 3U);
  EXPECT_EQ(kept.bytes()[0], std::byte{'o'});
}

TEST(AtomicFile, ChangesTheTargetOnlyOnCommit) {
  const TempFolder folder;
  const Path path = folder.write("a", "old");
  AtomicFile file(path);
  file.write("ne");
  file.write("w");
  EXPECT_EQ(read_file(path, 10), "old");
  file.commit();
  EXPECT_EQ(read_file(path, 10), "new");
  EXPECT_EQ(file_count(folder), 1);
}

TEST(AtomicFile, LeavesNothingWhenAbandonedOrWhenTheRenameFails) {
  const TempFolder folder;
  AtomicFile(folder.path() / "a").write("text");
  EXPECT_EQ(file_count(folder), 0);
  make_folder(folder.path() / "taken/inner");
  EXPECT_THROW(folder.write("taken", "text"), Error);
  EXPECT_EQ(file_count(folder), 1);
}

TEST(WriteAll, NamesTheFileOnAFullDisk) {
  const FileDescriptor full(::open("/dev/full", O_WRONLY | O_CLOEXEC));
  const std::byte byte{};
  EXPECT_THAT([&] { write_all(full, std::span(&byte, 1), "save.bin"); },
              ThrowsMessage<Error>(HasSubstr("save.bin: No space left")));
}

TEST(MakeFolder, AcceptsAFolderThatExistsButNotAFile) {
  const TempFolder folder;
  make_folder(folder.path());
  EXPECT_THAT([&] { make_folder(folder.write("a", "")); },
              ThrowsMessage<Error>(HasSubstr("cannot create the folder")));
}

}  // namespace
}  // namespace graft
