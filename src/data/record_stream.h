#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "data/columnar_input.h"
#include "data/records.h"
#include "data/sources.h"

namespace graft {

struct FileOfRecords {
  const DataFile* file = nullptr;
  RecordParser parser;
};

/// The records of all the data's files in turn, with one file open at a time.
class RecordStream {
 public:
  /// Its arguments must outlive it, and so must what `is_usable` refers to.
  RecordStream(const DataSources& sources, const DataOptions& options, HeaderTest is_usable,
               std::string text_field, BlankRows blank_rows, Reporter& reporter);

  /// Throws InputError, with the file and line, where the next row cannot be found.
  std::optional<DataRecord> next();

  /// The file of the last record. It stays valid until `release_finished_files`.
  const FileOfRecords& current() const { return opened_.back(); }
  void release_finished_files();

  /// Bytes of the files as they are stored. The size is 0 when it is not known.
  std::int64_t bytes_read() const;
  std::int64_t size() const;

  /// What a row is, such as "line", if all files were plain text. Otherwise empty.
  std::string text_unit() const;

  /// Once all are read: warns of files without rows, and of options that no file had a use for.
  void report() const;

 private:
  void open(const DataFile& file);

  const DataSources& sources_;
  const DataOptions& options_;
  HeaderTest is_usable_;
  std::string text_field_;
  BlankRows blank_rows_;
  Reporter& reporter_;
  ColumnarInput columns_;
  std::optional<RecordReader> reader_;
  std::deque<FileOfRecords> opened_;
  std::size_t next_file_ = 0;
  std::int64_t finished_bytes_ = 0;
  std::int64_t all_bytes_ = 0;
  std::set<SplitBy> units_;
  std::vector<std::string> empty_files_;
  bool used_encoding_ = false;
};

}  // namespace graft
