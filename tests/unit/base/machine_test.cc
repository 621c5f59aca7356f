#include "platform/machine.h"

#include <algorithm>
#include <string>

#include "support/helpers.h"

namespace graft {
namespace {

constexpr std::int64_t kHostBytes = std::int64_t{8} << 30;

// Stands for "/" on a host with 8 GiB available.
struct FakeRoot : testing::TempFolder {
  explicit FakeRoot(const std::string& membership) {
    make_folder(path() / "proc/self");
    write("proc/self/cgroup", membership);
    write("proc/meminfo", "MemTotal: 16777216 kB\nMemFree: 1024 kB\nMemAvailable: 8388608 kB\n");
  }

  void set(const std::string& file, const std::string& text) const {
    make_folder((path() / "sys/fs/cgroup" / file).parent_path());
    write("sys/fs/cgroup/" + file, text + "\n");
  }
};

int host_cores() { return usable_cores(testing::TempFolder().path()); }

TEST(UsableCores, RoundsAQuotaUpAndNeverExceedsTheHost) {
  const FakeRoot root("0::/\n");
  const auto with_quota = [&](const char* quota) {
    root.set("cpu.max", quota);
    return usable_cores(root.path());
  };
  EXPECT_EQ(with_quota("10000 100000"), 1);
  EXPECT_EQ(with_quota("100000 100000"), 1);
  EXPECT_EQ(with_quota("150000 100000"), std::min(host_cores(), 2));
  EXPECT_EQ(with_quota("900000000 100000"), host_cores());
  EXPECT_EQ(with_quota("max 100000"), host_cores());
  EXPECT_EQ(with_quota("100000 0"), host_cores());
}

TEST(UsableCores, ObeysAnAncestorAndNoSibling) {
  const FakeRoot root("0::/pod/ours\n");
  root.set("pod/ours/cpu.max", "max 100000");
  root.set("pod/theirs/cpu.max", "100000 100000");
  EXPECT_EQ(usable_cores(root.path()), host_cores());
  root.set("pod/cpu.max", "100000 100000");
  EXPECT_EQ(usable_cores(root.path()), 1);
}

TEST(UsableCores, ReadsVersionOneGroups) {
  const FakeRoot root("5:cpuset:/other\n4:cpu,cpuacct:/job\n");
  root.set("cpu/job/cpu.cfs_quota_us", "-1");
  root.set("cpu/other/cpu.cfs_quota_us", "50000");
  for (const std::string group : {"cpu/job", "cpu/other"}) {
    root.set(group + "/cpu.cfs_period_us", "100000");
  }
  EXPECT_EQ(usable_cores(root.path()), host_cores());
  root.set("cpu/job/cpu.cfs_quota_us", "50000");
  EXPECT_EQ(usable_cores(root.path()), 1);
}

TEST(AvailableMemory, IsTheHostsWithoutALowerLimit) {
  const FakeRoot root("0::/\n");
  EXPECT_EQ(available_memory(root.path()), kHostBytes);
  for (const char* limit : {"max", "99999999999999"}) {
    root.set("memory.max", limit);
    EXPECT_EQ(available_memory(root.path()), kHostBytes);
  }
}

TEST(AvailableMemory, IsTheLeastRoomInAnyGroupWithCachedFilesCountedAsFree) {
  const FakeRoot root("0::/pod/ours\n");
  root.set("pod/ours/memory.max", "5000");
  root.set("pod/ours/memory.stat", "anon_thp 7\nanon 1000\nfile 3500");
  EXPECT_EQ(available_memory(root.path()), 4000);
  root.set("pod/memory.max", "9000");
  root.set("pod/memory.stat", "anon 8000");
  EXPECT_EQ(available_memory(root.path()), 1000);
  root.set("pod/memory.stat", "anon 9001");
  EXPECT_EQ(available_memory(root.path()), 0);
}

TEST(AvailableMemory, ReadsAVersionOneContainerThatSeesItsGroupAsTheTop) {
  const FakeRoot root("7:memory:/docker/0123abcd\n");
  root.set("memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(available_memory(root.path()), kHostBytes);
  root.set("memory/memory.limit_in_bytes", "5000");
  root.set("memory/memory.stat", "rss 100\ntotal_cache 3000\ntotal_rss 1500");
  EXPECT_EQ(available_memory(root.path()), 3500);
}

TEST(Machine, HasAnAnswerWithoutProcOrSys) {
  const testing::TempFolder empty;
  EXPECT_GE(usable_cores(empty.path()), 1);
  EXPECT_GT(available_memory(empty.path()), 0);
}

}  // namespace
}  // namespace graft
