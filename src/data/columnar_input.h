#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "base/file.h"

namespace graft {

/// Parquet or Arrow data as a stream of JSON Lines, from pyarrow in a process of its own. That runs
/// in the Python that GRAFT_PYTHON names, or else in `python3`.
class ColumnarInput {
 public:
  /// "a Parquet file" or "an Arrow file" for one that begins so, and otherwise nothing.
  static std::string_view kind_of_file(std::string_view head);
  /// Whether it is a folder of Parquet files, or one that the datasets library saved.
  static bool is_folder_of_rows(const Path& path);
  /// Whether it is no file, but a name such as `train-*.parquet`.
  static bool is_pattern(const Path& path);

  /// `subject` begins each error. `file` is -1 for a folder or a pattern.
  ColumnarInput(std::string subject, const Path& path, int file);
  ColumnarInput(const ColumnarInput&) = delete;
  ColumnarInput& operator=(const ColumnarInput&) = delete;
  ~ColumnarInput();

  int rows() const { return rows_.get(); }

  /// Once the rows have ended. Throws InputError unless they were all.
  void check_whole() const;

 private:
  std::string subject_;
  FileDescriptor rows_;
  FileDescriptor messages_;
  pid_t process_ = 0;
};

}  // namespace graft
