#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "data/table.h"
#include "data/text_input.h"

namespace graft {

/// One row of a file, cut out but not yet checked.
struct DataRecord {
  /// The line on which it begins.
  std::int64_t line = 0;
  /// Its size in the file.
  std::size_t bytes = 0;
  std::string text;
  /// Instead of `text`, in a table.
  TableRow table_row;
};

/// Detects a data file's format and cuts it into rows. Cutting is quick and done in order; parsing
/// is left to any thread.
class RecordReader {
 public:
  enum class Format { JsonLines, JsonValues, Table, PlainText };

  /// A line of plain text becomes a row with the one field `line_field`.
  RecordReader(const std::string& path, HeaderTest is_usable, std::string line_field,
               Reporter& reporter);

  Format format() const { return format_; }
  const TextInput& input() const { return input_; }

  /// Throws InputError, with the file and line, where the next row cannot be found.
  std::optional<DataRecord> next();

  /// The row as an object. Throws InputError, without file or line, if it is broken.
  Json parse(const DataRecord& record) const;

 private:
  void skip_blank_lines();
  bool begins_with_json();
  bool first_value_spans_lines();
  std::optional<DataRecord> next_line();
  std::optional<DataRecord> next_json_value();
  std::optional<DataRecord> next_table_row();
  Json parse_cells(const TableRow& row) const;

  TextInput input_;
  std::string line_field_;
  Format format_ = Format::PlainText;
  TableLayout table_;
  bool in_array_ = false;
};

}  // namespace graft
