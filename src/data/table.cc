#include "data/table.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <string_view>
#include <utility>

#include "chat/chat_messages.h"
#include "data/encoding.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr int kMaxTitleLines = 32;
constexpr std::size_t kMaxHeaderBytes = std::size_t{256} << 10;

bool ends_cell(int byte, char delimiter) {
  return byte == delimiter || byte == '\n' || byte == TextInput::kEnd;
}

std::size_t skip_spaces(TextInput& input, std::size_t offset) {
  while (input.at(offset) == ' ') ++offset;
  return offset;
}

/// Reads the cell whose quote is at `offset`, and gives the offset of what ends it.
std::optional<std::size_t> scan_quoted(TextInput& input, std::size_t offset, char delimiter,
                                       std::string& cell) {
  while (true) {
    const std::size_t quote = input.find('"', ++offset);
    if (input.at(quote) == TextInput::kEnd) return std::nullopt;
    cell += input.view(offset, quote - offset);
    offset = quote + 1;
    if (input.at(offset) != '"') break;
    cell += '"';
  }
  offset = skip_spaces(input, offset);
  if (!ends_cell(input.at(offset), delimiter)) return std::nullopt;
  return offset;
}

struct Header {
  TableLayout layout;
  std::size_t begin = 0;
  std::size_t end = 0;
  /// The next row that is not empty has as many cells.
  bool fits_next_row = false;
};

Header try_header(TextInput& input, std::size_t offset, char delimiter) {
  Header header{.layout = {.delimiter = delimiter, .padded = true}, .begin = offset};
  TableRow row = scan_table_row(input, offset, header.layout);
  header.end = row.end;
  if (row.bad_quote || row.end - offset > kMaxHeaderBytes) return header;
  const std::string_view line = input.view(offset, row.end - offset);
  header.layout.padded = line.find(std::string{delimiter, ' '}) != std::string_view::npos;
  for (const std::string& cell : row.cells) header.layout.columns.emplace_back(trim_space(cell));
  for (int tries = 0; tries < kMaxTitleLines; ++tries) {
    row = scan_table_row(input, row.end, header.layout);
    if (row.filled_cells() > 0) break;
  }
  header.fits_next_row = row.filled_cells() > 0 && row.cells.size() == header.layout.columns.size();
  return header;
}

bool is_identifier(std::string_view name) {
  return std::all_of(name.begin(), name.end(), [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_';
  });
}

// A sentence may list "images, text, and sound".
bool may_be_prose(const Header& header) {
  const std::vector<std::string>& names = header.layout.columns;
  if (names.size() < 2) return true;
  return header.layout.padded && header.layout.delimiter != '\t' &&
         (header.begin > 0 || !std::all_of(names.begin(), names.end(), is_identifier));
}

// Without a name that is known, it takes more to tell a table from lines of text.
bool looks_like_header(const Header& header) {
  const std::vector<std::string>& names = header.layout.columns;
  return names.size() > 1 && header.fits_next_row && !header.layout.padded &&
         std::all_of(names.begin(), names.end(), is_identifier);
}

std::optional<Header> find_header(TextInput& input, std::string_view delimiters, bool declared,
                                  HeaderTest is_usable) {
  std::optional<Header> usable;
  std::optional<Header> widest;
  std::size_t offset = 0;
  for (int line = 0; line <= kMaxTitleLines && input.at(offset) != TextInput::kEnd; ++line) {
    for (const char delimiter : delimiters) {
      Header header = try_header(input, offset, delimiter);
      const std::size_t width = header.layout.columns.size();
      if ((declared || !may_be_prose(header)) && is_usable(header.layout.columns)) {
        if (header.fits_next_row) return header;
        if (!usable && (declared || line == 0)) usable = header;
      }
      if (line == 0 && (!widest || width > widest->layout.columns.size())) widest = header;
    }
    offset = input.find('\n', offset) + 1;
  }
  if (usable) return usable;
  // Its first row will be refused, with the names of these columns.
  if (widest && (declared || looks_like_header(*widest))) return widest;
  return std::nullopt;
}

void check_columns(const std::vector<std::string>& names, std::string_view encoding) {
  if (names.empty()) fail_input("it is not a header; the first line must name the columns");
  if (names.size() > kMaxColumns)
    fail_input("it has more columns than the limit of {}", kMaxColumns);
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    check_decoded(name, encoding);
    if (!name.empty() && !seen.insert(name).second) {
      fail_input("two columns are named `{}`; rename one", name);
    }
  }
}

void pass_title(TextInput& input, const Header& header, Reporter& reporter) {
  if (header.begin == 0) return;
  const std::size_t cells = scan_table_row(input, 0, header.layout).filled_cells();
  input.take(header.begin);
  const std::string message = fmt::format(
      "{}: line {} is the header, and what is above it is left out", input.name(), input.line());
  // A line as full as a row may have been one.
  if (cells >= header.layout.columns.size()) {
    reporter.warning(message);
  } else {
    reporter.notice(message);
  }
}

// Prose has a space or a line end after its commas, and code is indented with tabs.
bool is_punctuated(std::string_view cell, const TableLayout& layout) {
  const auto holds = [&](char first, char second) {
    return cell.find(std::string{first, second}) != std::string_view::npos;
  };
  if (layout.delimiter == '\t') return layout.columns.size() == 2 && holds('\n', '\t');
  return holds(layout.delimiter, '\n') || (!layout.padded && holds(layout.delimiter, ' '));
}

}  // namespace

std::size_t TableRow::filled_cells() const {
  return std::count_if(cells.begin(), cells.end(),
                       [](const std::string& cell) { return !trim_space(cell).empty(); });
}

TableRow scan_table_row(TextInput& input, std::size_t offset, const TableLayout& layout) {
  TableRow row;
  if (input.view(offset, kByteOrderMark.size()) == kByteOrderMark) offset += kByteOrderMark.size();
  for (bool more = true; more && row.cells.size() <= kMaxColumns;) {
    if (layout.padded) offset = skip_spaces(input, offset);
    std::string& cell = row.cells.emplace_back();
    std::optional<std::size_t> end;
    if (input.at(offset) == '"') {
      end = scan_quoted(input, offset, layout.delimiter, cell);
      // Tab-separated files are often written without quoting, and then a quote is text.
      row.bad_quote = !end && layout.delimiter != '\t';
      if (row.bad_quote) break;
      if (end) ++row.quoted_cells;
    }
    if (!end) {
      end = offset;
      while (!ends_cell(input.at(*end), layout.delimiter)) ++*end;
      cell = input.view(offset, *end - offset);
      if (layout.padded) cell.erase(cell.find_last_not_of(' ') + 1);
    }
    more = input.at(*end) == layout.delimiter;
    offset = *end + (more ? 1 : 0);
  }
  row.end = input.find('\n', offset) + 1;
  return row;
}

bool may_be_several_rows(const TableRow& row, std::string_view text, const TableLayout& layout) {
  const auto width = std::ssize(layout.columns);
  // Only a writer that knows of quoting quotes every cell, or doubles a quote.
  if (width < 2 || row.quoted_cells >= layout.columns.size()) return false;
  for (const std::string& cell : row.cells) {
    if (cell.find('\n') == std::string::npos) continue;
    if (cell.find('"') != std::string::npos || is_punctuated(cell, layout)) return false;
  }
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    if (!line.empty() && std::ranges::count(line, layout.delimiter) != width - 1) return false;
    text.remove_prefix(std::min(text.size(), line.size() + 1));
  }
  return true;
}

std::optional<TableLayout> read_table_header(TextInput& input, std::optional<char> declared,
                                             HeaderTest is_usable, Reporter& reporter) {
  std::string delimiters = declared == '\t' ? "\t,;|" : ",\t;|";
  // Excel's way to name the delimiter.
  if (input.view(0, 4) == "sep=" && input.at(5) == '\n' && input.at(4) < 0x80) {
    delimiters = input.take(6).substr(4, 1);
    declared = delimiters.front();
  }
  std::optional<Header> header = find_header(input, delimiters, declared.has_value(), is_usable);
  if (!header) return std::nullopt;
  pass_title(input, *header, reporter);
  try {
    check_columns(header->layout.columns, input.encoding());
  } catch (const InputError& error) {
    fail_input("{}, line {}: {}", input.name(), input.line(), error.what());
  }
  input.take(header->end - header->begin);
  return std::move(header->layout);
}

}  // namespace graft
