#include "base/paths.h"

#include "base/staged_folder.h"

namespace graft {

bool is_present(const Path& path) {
  std::error_code ignored;
  if (std::filesystem::exists(path, ignored)) return true;
  // A StagedFolder's link that leads nowhere stands for a name that the result in force lacks.
  const Path text = std::filesystem::read_symlink(path, ignored);
  return !text.empty() && !is_staging(*text.begin());
}

bool is_file(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

bool is_same_file(const Path& left, const Path& right) {
  std::error_code ignored;
  return std::filesystem::equivalent(left, right, ignored);
}

std::vector<Path> entries_of(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  std::filesystem::directory_iterator entry(folder, error);
  for (; !error && entry != end(entry); entry.increment(error)) entries.push_back(entry->path());
  return entries;
}

}  // namespace graft
