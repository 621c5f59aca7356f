#include "platform/file_pattern.h"

#include <glob.h>

#include <algorithm>
#include <cerrno>
#include <memory>

#include "platform/error.h"
#include "platform/file.h"

namespace graft {
namespace {

std::string escape_for_glob(std::string_view path) {
  std::string escaped;
  for (const char letter : path) {
    if (std::string_view("*?[\\").find(letter) != std::string_view::npos) escaped += '\\';
    escaped += letter;
  }
  return escaped;
}

std::vector<std::string> run_glob(const std::string& pattern, int flags = 0) {
  glob_t found{};
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&found, ::globfree);
  const auto stops = [](const char* /*folder*/, int error) { return error == EACCES ? 1 : 0; };
  const int status = ::glob(pattern.c_str(), flags | GLOB_NOSORT, stops, &found);
  if (status == GLOB_NOMATCH) return {};
  if (status != 0) fail_input("cannot read {}: a folder that it names may not be listed", pattern);
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

/// `folder` is taken as it is written, and is empty or ends in a slash.
void match_below(const std::string& folder, std::string_view pattern,
                 std::vector<std::string>& matches) {
  const std::string start = escape_for_glob(folder);
  const std::size_t any_depth = ("/" + std::string(pattern)).find("/**/");
  if (any_depth == std::string::npos) {
    const std::vector<std::string> found = run_glob(start + std::string(pattern));
    matches.insert(matches.end(), found.begin(), found.end());
  } else if (any_depth > 0) {
    for (const std::string& inner : run_glob(start + std::string(pattern.substr(0, any_depth)))) {
      match_below(inner, pattern.substr(any_depth), matches);
    }
  } else {
    match_below(folder, pattern.substr(3), matches);
    for (const std::string& inner : run_glob(start + "*", GLOB_ONLYDIR)) {
      std::error_code unknown;
      if (is_directory(symlink_status(Path(inner), unknown))) {
        match_below(inner + "/", pattern, matches);
      }
    }
  }
}

}  // namespace

bool is_file_pattern(std::string_view text) {
  return text.find_first_of("*?[") != std::string_view::npos;
}

std::vector<std::string> expand_file_pattern(const std::string& pattern) {
  // A folder that exists is no pattern, whatever its name holds.
  std::size_t literal = 0;
  std::error_code unknown;
  for (std::size_t slash = pattern.find('/');
       slash != std::string::npos && is_directory(Path(pattern.substr(0, slash + 1)), unknown);
       slash = pattern.find('/', literal)) {
    literal = slash + 1;
  }
  std::vector<std::string> matches;
  match_below(pattern.substr(0, literal), std::string_view(pattern).substr(literal), matches);
  std::ranges::sort(matches);
  matches.erase(std::unique(matches.begin(), matches.end()), matches.end());
  return matches;
}

}  // namespace graft
