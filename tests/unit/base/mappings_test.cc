#include "platform/mappings.h"

#include <csignal>

#include "support/helpers.h"

namespace graft {
namespace {

TEST(MappingsDeathTest, ReadingAFileThatWasCutShortNamesIt) {
  const testing::TempFolder folder;
  const MappedFile other(folder.write("other", "whole"));
  const Path path = folder.write("weights", std::string(200'000, 'a'));
  const MappedFile file(path);
  const MappedFile copy(path, FileAccess::Copy);
  std::filesystem::resize_file(path, 10);
  EXPECT_THROW(check_unchanged(file), Error);
  EXPECT_NO_THROW(check_unchanged(other));
  EXPECT_NO_THROW(check_unchanged(copy));
  EXPECT_EXIT(std::raise(std::to_integer<int>(file.bytes().back())), ::testing::ExitedWithCode(1),
              "weights was overwritten or cut short");
}

TEST(Mappings, ReleasingPagesChangesNoBytes) {
  const testing::TempFolder folder;
  const Path path = folder.write("weights", std::string(200'000, 'a'));
  for (const FileAccess access : {FileAccess::InPlace, FileAccess::Copy}) {
    const MappedFile file(path, access);
    release_mapped_pages(file.bytes().subspan(5));
    EXPECT_EQ(file.bytes()[100'000], std::byte{'a'});
  }
}

}  // namespace
}  // namespace graft
