#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "chat/usage/usage_record.h"
#include "data/row_reader.h"

namespace graft {

/// A RowReader for files of which only some have the columns that the options name. Rows without
/// those columns are read as if none were named.
class MixedRowReader {
 public:
  MixedRowReader(DataOptions options, RowUse use);

  /// Until this is called, every row must have the named columns.
  void allow_other_forms();

  /// Rows that have `saved` columns are read by them, as far as the options name no others.
  void prefer(const Columns& saved);

  /// As RowReader's, and as safe to call from many threads.
  PlainRow read(Json row);
  bool knows_columns(const std::vector<std::string>& names) const;

  /// Throws InputError if no row of `data` had the named columns, which may be misspelt.
  void check_columns_were_found(const std::string& data) const;

 private:
  const RowReader* saved_reader(const std::vector<std::string>& names) const;

  DataOptions options_;
  RowUse use_;
  std::optional<RowReader> named_;
  DataOptions without_names_;
  std::optional<RowReader> unnamed_;
  /// The saved columns, and then their prompt alone.
  std::deque<DataOptions> saved_options_;
  std::deque<RowReader> saved_;
  std::atomic<bool> found_ = false;
};

}  // namespace graft
