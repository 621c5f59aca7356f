#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "platform/child_process.h"

namespace graft {

/// Parquet or Arrow files as JSON Lines, from pyarrow in a process of its own. That starts with the
/// first file and serves the later ones too. It runs in the Python that GRAFT_PYTHON names, or else
/// in `python3`.
class ColumnarInput {
 public:
  /// "a Parquet file" or "an Arrow file" for one that begins so, and otherwise nothing.
  static std::string_view kind_of_file(std::string_view head);

  /// Begins the open `file`, once the last one has been read to its end. `subject` begins each
  /// error.
  void open(std::string subject, int file);

  /// The file's next bytes, and none at its end. Throws InputError unless they were all.
  std::string read();

 private:
  std::string subject_;
  std::optional<ChildProcess> process_;
  bool in_file_ = false;
};

}  // namespace graft
