#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "graft/error.h"
#include "graft/reporter.h"
#include "platform/file.h"

namespace graft::testing {

/// A fresh folder that is removed with the object.
class TempFolder {
 public:
  TempFolder() {
    std::string name = std::filesystem::temp_directory_path() / "graft-test-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) throw Error("cannot create a temporary folder");
    path_ = name;
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const Path& path() const { return path_; }

  Path write(const std::string& name, std::string_view text) const {
    write_file_atomically(path_ / name, text);
    return path_ / name;
  }

 private:
  Path path_;
};

struct RecordingReporter : Reporter {
  void notice(std::string_view message) override { notices.emplace_back(message); }
  void warning(std::string_view message) override { warnings.emplace_back(message); }

  std::vector<std::string> notices;
  std::vector<std::string> warnings;
};

/// Matches a callable that throws InputError with `text` in its message.
inline auto refuses(const std::string& text) {
  return ::testing::ThrowsMessage<InputError>(::testing::HasSubstr(text));
}

}  // namespace graft::testing
