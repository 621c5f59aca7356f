#include "data/records.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "chat/chat_messages.h"
#include "data/encoding.h"
#include "data/file_kind.h"
#include "platform/error.h"

namespace graft {
namespace {

using RecordFormat = RecordParser::Format;

bool is_space(int byte) { return byte == ' ' || byte == '\t' || byte == '\n' || byte == '\r'; }

std::size_t skip_space(TextInput& input, std::size_t offset) {
  while (is_space(input.at(offset))) ++offset;
  return offset;
}

/// The size of the JSON value that comes next, by its brackets alone. Nothing if it does not end.
std::optional<std::size_t> json_value_size(TextInput& input) {
  std::size_t depth = 0;
  for (std::size_t offset = 0;; ++offset) {
    const int byte = input.at(offset);
    if (byte == TextInput::kEnd) return std::nullopt;
    if (byte == '"') {
      for (++offset; input.at(offset) != '"'; offset += input.at(offset) == '\\' ? 2 : 1) {
        if (input.at(offset) == '\n' || input.at(offset) == TextInput::kEnd) return std::nullopt;
      }
    } else if (byte == '{' || byte == '[') {
      ++depth;
    } else if (depth == 0) {
      if (byte == ',' || byte == ']' || byte == '\n') return std::max<std::size_t>(offset, 1);
    } else if ((byte == '}' || byte == ']') && --depth == 0) {
      return offset + 1;
    }
  }
}

// Both come along with data that is copied from a chat or a web page.
bool is_fence(std::string_view line) { return line.starts_with("```"); }

bool is_comment(std::string_view line) {
  return line.starts_with("//") || line.starts_with("/*") || line.starts_with('#');
}

void refuse_fence(std::string_view line) {
  if (is_fence(line)) fail_input("the line is a Markdown code fence, not a row; remove it");
}

Json parse_object(std::string_view text) {
  refuse_fence(text);
  if (is_comment(text)) fail_input("the line is a comment, which JSON does not allow; remove it");
  Json row;
  try {
    row = parse_json(text, "the row");
  } catch (const InputError& error) {
    // The parser counts lines from the row's first, and the user from the file's.
    std::string message = error.what();
    constexpr std::string_view kPlace = "parse error at line ";
    if (const std::size_t place = message.find(kPlace); place != std::string::npos) {
      const bool first = message.compare(place + kPlace.size(), 3, "1, ") == 0;
      message.replace(place, kPlace.size() + (first ? 3 : 0), first ? "at " : "on its line ");
    }
    if (message.starts_with("the row: not")) message.replace(0, 8, "the row is");
    throw InputError(message);
  }
  if (!row.is_object()) fail_input("a row must be a JSON object, not {}", row.type_name());
  return row;
}

std::string stray_quote_advice(int lines) {
  return fmt::format(
      "a quote joins {} lines that each look like a whole row; if they are rows, put that cell in "
      "quotes and write its own quote twice, and if they are one, quote all of its cells",
      lines);
}

Json parse_cells(const TableRow& row, const TableLayout& table, std::string_view encoding) {
  if (row.bad_quote) {
    fail_input(
        "a quoted cell is not closed, or text follows its closing quote; write a quote inside a "
        "cell twice");
  }
  if (row.doubtful_lines > 0) throw InputError(stray_quote_advice(row.doubtful_lines));
  const std::vector<std::string>& names = table.columns;
  Json object = Json::object();
  Json::object_t::Container& fields = object.get_ref<Json::object_t&>();
  std::size_t named = 0;
  for (std::size_t i = 0; i < names.size(); ++i) named = names[i].empty() ? named : i + 1;
  for (std::size_t i = 0; i < std::max(named, row.cells.size()); ++i) {
    if (i >= row.cells.size() || (i >= named && !trim_space(row.cells[i]).empty())) {
      if (row.cells.size() == 1) refuse_fence(row.cells[0]);
      fail_input(
          "the header names {} columns, but the row has {}; a cell that holds {} or a line break "
          "needs quotes around it",
          named, row.cells.size(),
          table.delimiter == '\t' ? "a tab" : fmt::format("`{}`", table.delimiter));
    }
    if (i >= named || (names[i].empty() && row.cells[i].empty())) continue;
    check_decoded(row.cells[i], encoding);
    fields.emplace_back(names[i].empty() ? fmt::format("column {}", i + 1) : names[i],
                        row.cells[i]);
  }
  return object;
}

}  // namespace

RecordReader::RecordReader(const DataFile& file, const DataOptions& options, HeaderTest is_usable,
                           std::string text_field, BlankRows blank_rows, ColumnarInput& columns,
                           Reporter& reporter)
    : input_(file.path, file.name, options.encoding, columns, file.contents),
      reporter_(reporter),
      parser_{.text_field = std::move(text_field), .encoding = input_.encoding()},
      blank_rows_(blank_rows) {
  const std::string extension = data_extension(file.path);
  const FileKind kind = kind_of_extension(extension);
  if (input_.is_columnar() || file.contents != nullptr) {
    parser_.format = RecordFormat::JsonLines;
  } else if (kind != FileKind::Rows && options.split_by != SplitBy::Auto) {
    unit_ = options.split_by;
  } else if (kind == FileKind::Markup || (kind == FileKind::Text && file.in_folder)) {
    unit_ = SplitBy::File;
  } else {
    detect_format(extension, is_usable);
  }
}

void RecordReader::detect_format(const std::string& extension, HeaderTest is_usable) {
  skip_blank_lines();
  if (extension == ".json" || extension == ".jsonl" || extension == ".ndjson" ||
      begins_with_json()) {
    const bool spans_lines = input_.at(skip_space(input_, 0)) == '[' || first_value_spans_lines();
    parser_.format = spans_lines ? RecordFormat::JsonValues : RecordFormat::JsonLines;
    return;
  }
  std::optional<char> delimiter;
  if (extension == ".csv") delimiter = ',';
  if (extension == ".tsv" || extension == ".tab") delimiter = '\t';
  if (auto table = read_table_header(input_, delimiter, is_usable, reporter_)) {
    parser_.format = RecordFormat::Table;
    parser_.table = std::move(*table);
    next_line_ = input_.line();
  } else {
    unit_ = SplitBy::Line;
  }
}

void RecordReader::skip_blank_lines() {
  for (std::size_t offset = 0; is_space(input_.at(offset));) {
    if (input_.at(offset++) == '\n') input_.take(std::exchange(offset, 0));
  }
}

// A broken first row must not turn a file into plain text, so the second line may speak too.
bool RecordReader::begins_with_json() {
  const auto opens_object = [&](std::size_t offset) {
    offset = skip_space(input_, offset);
    if (input_.at(offset) != '{') return false;
    const int next = input_.at(skip_space(input_, offset + 1));
    return next == '"' || next == '\'' || next == '}';
  };
  const auto opens_rows = [&](std::size_t offset) {
    if (input_.at(offset) != '[') return opens_object(offset);
    return opens_object(offset + 1) || input_.at(skip_space(input_, offset + 1)) == ']';
  };
  const std::size_t first = skip_space(input_, 0);
  if (opens_rows(first)) return true;
  // A table's first cell may hold JSON as well, but then a header with a tab is above it.
  const std::size_t line_end = input_.find('\n', first);
  if (input_.view(0, line_end).find('\t') != std::string_view::npos) return false;
  std::size_t body = first;
  while (is_fence(input_.view(body, 3)) || is_comment(input_.view(body, 2))) {
    body = skip_space(input_, input_.find('\n', body));
  }
  return opens_object(line_end) || opens_rows(body);
}

bool RecordReader::first_value_spans_lines() {
  const std::size_t line_end = input_.find('\n', 0);
  if (trim_space(input_.view(0, line_end)) == "{") {
    return input_.at(skip_space(input_, line_end)) == '"';
  }
  const std::size_t size = json_value_size(input_).value_or(0);
  return size > line_end && Json::accept(input_.view(0, size));
}

std::optional<DataRecord> RecordReader::next() {
  // Elsewhere a blank line is only spacing, and so it is at a file's end.
  const bool blank_line_is_row = unit_ == SplitBy::Line || parser_.table.columns.size() == 1;
  if (blank_rows_ == BlankRows::Skip || !blank_line_is_row) return next_filled();
  if (!waiting_) waiting_ = next_filled();
  if (waiting_ && next_line_ < waiting_->line) {
    return DataRecord{.line = next_line_++, .is_blank = true};
  }
  next_line_ = input_.line();
  return std::exchange(waiting_, std::nullopt);
}

std::optional<DataRecord> RecordReader::next_filled() {
  if (parser_.format == RecordFormat::Table) return next_table_row();
  if (parser_.format == RecordFormat::JsonValues) return next_json_value();
  if (unit_ == SplitBy::File) return next_document();
  return unit_ == SplitBy::Paragraph ? next_paragraph() : next_line();
}

std::optional<DataRecord> RecordReader::next_line() {
  while (input_.at(0) != TextInput::kEnd) {
    const std::int64_t line = input_.line();
    std::string_view text = input_.take(input_.find('\n', 0) + 1);
    // Files that were joined keep each one's mark.
    if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
    if (text.ends_with('\n')) text.remove_suffix(1);
    if (!trim_space(text).empty()) return DataRecord{line, text.size(), std::string(text)};
  }
  return std::nullopt;
}

std::optional<DataRecord> RecordReader::next_paragraph() {
  std::optional<DataRecord> paragraph = next_line();
  while (paragraph && input_.at(0) != TextInput::kEnd) {
    std::string_view text = input_.take(input_.find('\n', 0) + 1);
    if (trim_space(text).empty()) break;
    if (text.ends_with('\n')) text.remove_suffix(1);
    paragraph->bytes = paragraph->text.append("\n").append(text).size();
    if (paragraph->bytes > kMaxRowBytes) {
      fail_input(
          "{}, line {}: the paragraph is longer than the limit of {} MiB; use @split-by=line",
          input_.name(), paragraph->line, kMaxRowBytes >> 20);
    }
  }
  return paragraph;
}

std::optional<DataRecord> RecordReader::next_document() {
  const std::size_t size = input_.view(0, kMaxRowBytes + 1).size();
  if (size > kMaxRowBytes) {
    fail_input("{} is longer than a row's limit of {} MiB; use @split-by=paragraph or line",
               input_.name(), kMaxRowBytes >> 20);
  }
  const std::string_view text = input_.take(size);
  if (trim_space(text).empty()) return std::nullopt;
  return DataRecord{1, size, std::string(text)};
}

std::optional<DataRecord> RecordReader::next_json_value() {
  for (int byte = input_.at(0); is_space(byte) || byte == ',' || byte == (in_array_ ? ']' : '[');
       byte = input_.at(0)) {
    if (byte == '[' || byte == ']') in_array_ = !in_array_;
    input_.take(1);
  }
  const std::int64_t line = input_.line();
  if (input_.at(0) == TextInput::kEnd) {
    if (!in_array_) return std::nullopt;
    fail_input("{}, line {}: the JSON array has no closing `]`, so the file may be cut off",
               input_.name(), line);
  }
  const std::optional<std::size_t> size = json_value_size(input_);
  if (!size) {
    fail_input(
        "{}, line {}: the JSON value does not end within the file or {} MiB: a quote or a bracket "
        "is missing, or the file is cut off",
        input_.name(), line, kMaxRowBytes >> 20);
  }
  return DataRecord{line, *size, std::string(input_.take(*size))};
}

std::optional<DataRecord> RecordReader::next_table_row() {
  const TableLayout& table = parser_.table;
  const auto is_named = [](const std::string& cell, const std::string& name) {
    return trim_space(cell) == name;
  };
  while (input_.at(0) != TextInput::kEnd) {
    const std::int64_t line = input_.line();
    TableRow row = scan_table_row(input_, 0, table);
    const std::string_view text = input_.take(row.end);
    const auto lines = static_cast<int>(input_.line() - line) + (text.ends_with('\n') ? 0 : 1);
    if (lines > 1 && !row.bad_quote && may_be_several_rows(row, text, table)) {
      row.doubtful_lines = lines;
    }
    // Files that were joined repeat the header.
    const bool is_header =
        row.cells.size() > 1 && std::equal(row.cells.begin(), row.cells.end(),
                                           table.columns.begin(), table.columns.end(), is_named);
    if (row.bad_quote || (row.filled_cells() > 0 && !is_header)) {
      return DataRecord{.line = line, .bytes = text.size(), .table_row = std::move(row)};
    }
    const bool has_cells = row.cells.size() > 1 || row.quoted_cells > 0;
    if (blank_rows_ == BlankRows::Keep && has_cells && !is_header) {
      return DataRecord{.line = line, .bytes = text.size(), .is_blank = true};
    }
  }
  return std::nullopt;
}

Json RecordParser::parse(const DataRecord& record) const {
  if (record.is_blank) throw BlankRow("the row is empty");
  if (format == Format::Table) return parse_cells(record.table_row, table, encoding);
  check_decoded(record.text, encoding);
  if (format == Format::PlainText) return {{text_field, record.text}};
  std::string_view text = trim_space(record.text);
  if (text.ends_with("},")) text.remove_suffix(1);
  return parse_object(text);
}

}  // namespace graft
