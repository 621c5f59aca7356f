#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "platform/file.h"

namespace graft {

/// Parquet or Arrow files as JSON Lines, from pyarrow in a process of its own. That starts with the
/// first file and serves the later ones too. It runs in the Python that GRAFT_PYTHON names, or else
/// in `python3`.
class ColumnarInput {
 public:
  /// "a Parquet file" or "an Arrow file" for one that begins so, and otherwise nothing.
  static std::string_view kind_of_file(std::string_view head);

  ColumnarInput() = default;
  ColumnarInput(const ColumnarInput&) = delete;
  ColumnarInput& operator=(const ColumnarInput&) = delete;
  ~ColumnarInput();

  /// Begins the open `file`, once the last one has been read to its end. `subject` begins each
  /// error.
  void open(std::string subject, int file);

  /// The file's next bytes, and none at its end. Throws InputError unless they were all.
  std::string read();

 private:
  void start();
  [[noreturn]] void refuse() const;

  std::string subject_;
  FileDescriptor requests_;
  FileDescriptor rows_;
  FileDescriptor messages_;
  pid_t process_ = 0;
  bool in_file_ = false;
};

}  // namespace graft
