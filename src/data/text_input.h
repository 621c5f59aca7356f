#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace graft {

class ColumnarInput;

inline constexpr std::size_t kMaxRowBytes = std::size_t{32} << 20;

/// A data file as a stream of UTF-8 with LF line ends, whatever its compression, encoding and line
/// ends. Offsets count from the first byte not yet taken, and reach one row's length ahead.
class TextInput {
 public:
  static constexpr int kEnd = -1;

  /// `path` is a file, or "-" for standard input, and `name` stands for it in messages. `encoding`
  /// is for a file without a byte-order mark, and empty for UTF-8. Parquet and Arrow come as JSON
  /// Lines, through `columns`. Throws InputError for anything else that is not text. With
  /// `contents`, which must outlive it, those are read in place of `path`, and as UTF-8.
  TextInput(const std::string& path, std::string name, const std::string& encoding,
            ColumnarInput& columns, const std::string* contents = nullptr);
  TextInput(const TextInput&) = delete;
  TextInput& operator=(const TextInput&) = delete;
  ~TextInput();

  const std::string& name() const { return name_; }
  /// The one in which it is read.
  const std::string& encoding() const;
  bool is_columnar() const;

  /// The number of the line on which offset 0 lies.
  std::int64_t line() const { return line_; }

  /// The byte at `offset`, or kEnd.
  int at(std::size_t offset) {
    if (start_ + offset >= buffer_.size() && !reach(offset)) return kEnd;
    return static_cast<unsigned char>(buffer_[start_ + offset]);
  }

  /// The offset of the next `byte` from `offset` on, or else the one where `at` gives kEnd.
  std::size_t find(char byte, std::size_t offset);

  /// At most `count` bytes, valid until the next call.
  std::string_view view(std::size_t offset, std::size_t count);

  /// Passes `count` bytes and gives them, valid until the next call. Refuses more than a row's
  /// limit.
  std::string_view take(std::size_t count);

  /// Bytes of the file as it is stored. The size is 0 when it is not known.
  std::int64_t bytes_read() const;
  std::int64_t size() const;

 private:
  class Source;

  bool reach(std::size_t offset);
  void append(std::string_view block);

  std::string name_;
  std::string_view unit_;
  std::unique_ptr<Source> source_;
  std::string buffer_;
  std::size_t start_ = 0;
  std::int64_t line_ = 1;
  /// Carriage returns at the end of the last block, whose meaning the next one decides.
  std::size_t held_returns_ = 0;
  bool returns_end_lines_ = false;
};

}  // namespace graft
