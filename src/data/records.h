#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "data/sources.h"
#include "data/table.h"
#include "data/text_input.h"
#include "graft/error.h"

namespace graft {

/// A row with nothing in it.
class BlankRow : public InputError {
 public:
  using InputError::InputError;
};

/// Blank rows matter where answers must line up with rows.
enum class BlankRows { Skip, Keep };

/// One row of a file, cut out but not yet checked.
struct DataRecord {
  /// The line on which it begins.
  std::int64_t line = 0;
  /// Its size in the file.
  std::size_t bytes = 0;
  std::string text;
  /// Instead of `text`, in a table.
  TableRow table_row;
  bool is_blank = false;
};

/// Turns one file's records into objects, on any thread. It outlives the open file.
struct RecordParser {
  enum class Format { JsonLines, JsonValues, Table, PlainText };

  Format format = Format::PlainText;
  /// The one field of a row of plain text.
  std::string text_field;
  std::string encoding;
  TableLayout table;

  /// Throws InputError, without file or line, if the row is broken.
  Json parse(const DataRecord& record) const;
};

/// Detects a data file's format and cuts it into rows. Cutting is quick and done in order.
class RecordReader {
 public:
  /// Of `options`, it follows `encoding` and `split_by`.
  RecordReader(const DataFile& file, const DataOptions& options, HeaderTest is_usable,
               std::string text_field, BlankRows blank_rows, ColumnarInput& columns,
               Reporter& reporter);

  const RecordParser& parser() const { return parser_; }
  const TextInput& input() const { return input_; }
  /// What a row is, in plain text. `Auto` in any other format.
  SplitBy unit() const { return unit_; }

  /// Throws InputError, with the file and line, where the next row cannot be found.
  std::optional<DataRecord> next();

 private:
  void detect_format(const std::string& extension, HeaderTest is_usable);
  void skip_blank_lines();
  bool begins_with_json();
  bool first_value_spans_lines();
  std::optional<DataRecord> next_filled();
  std::optional<DataRecord> next_line();
  std::optional<DataRecord> next_paragraph();
  std::optional<DataRecord> next_document();
  std::optional<DataRecord> next_json_value();
  std::optional<DataRecord> next_table_row();

  TextInput input_;
  Reporter& reporter_;
  RecordParser parser_;
  SplitBy unit_ = SplitBy::Auto;
  bool in_array_ = false;
  BlankRows blank_rows_;
  /// A record that waits for the blank lines before it, of which the next is `next_line_`.
  std::optional<DataRecord> waiting_;
  std::int64_t next_line_ = 1;
};

}  // namespace graft
