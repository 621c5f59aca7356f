#include "platform/machine.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "platform/arithmetic.h"
#include "platform/process.h"

namespace graft {
namespace {

// The file's `index`th word, if that is a positive number. "max" and -1 both mean no limit.
std::optional<std::int64_t> read_number(const Path& path, int index = 0) {
  std::ifstream file(path);
  std::int64_t number = 0;
  for (int word = 0; word <= index; ++word) file >> number;
  return file && number > 0 ? std::optional(number) : std::nullopt;
}

// The number after `key` in a file of "key number ..." lines.
std::optional<std::int64_t> read_field(const Path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    std::int64_t number = 0;
    if (word == key && file >> number) return number;
  }
  return std::nullopt;
}

// This process's groups and their ancestors, whose limits all apply, in both cgroup versions.
std::vector<Path> control_groups(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string listed = "," + line.substr(first + 1, second - first - 1) + ",";
    const bool unified = listed == ",,";
    if (!unified && listed.find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (unified ? "" : controller));
    for (const Path& part : Path(line.substr(second + 1)).relative_path()) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

int usable_cores(const Path& root) {
  auto cores = static_cast<std::int64_t>(allowed_cores().count());
  if (cores == 0) cores = std::thread::hardware_concurrency();
  const auto cap = [&](std::optional<std::int64_t> quota, std::optional<std::int64_t> period) {
    if (quota && period) cores = std::min(cores, ceil_div(*quota, *period));
  };
  for (const Path& group : control_groups(root, "cpu")) {
    cap(read_number(group / "cpu.max"), read_number(group / "cpu.max", 1));
    cap(read_number(group / "cpu.cfs_quota_us"), read_number(group / "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<std::int64_t>(cores, 1));
}

std::int64_t available_memory(const Path& root) {
  const auto kibibytes = read_field(root / "proc/meminfo", "MemAvailable:");
  std::int64_t bytes =
      kibibytes ? *kibibytes * 1024 : ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  for (const Path& group : control_groups(root, "memory")) {
    // Cached files give way under pressure, so only anonymous memory counts as taken.
    const auto cap = [&](const char* limit_file, const char* taken_key) {
      if (const auto limit = read_number(group / limit_file)) {
        bytes = std::min(bytes, *limit - read_field(group / "memory.stat", taken_key).value_or(0));
      }
    };
    cap("memory.max", "anon");
    cap("memory.limit_in_bytes", "total_rss");
  }
  return std::max<std::int64_t>(bytes, 0);
}

}  // namespace graft
