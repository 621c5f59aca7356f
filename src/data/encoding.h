#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "graft/error.h"

namespace graft {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// Turns a file's blocks into UTF-8. What cannot be decoded comes out as bytes that
/// `check_decoded` refuses, so that the error has a line.
class Transcoder {
 public:
  /// The encoding is the one that a byte-order mark in `head` says, or else `named`, or else UTF-8.
  /// Throws InputError if iconv does not know it.
  Transcoder(std::string_view head, const std::string& named);

  const std::string& encoding() const { return encoding_; }

  std::string decode(std::string block, bool last);

 private:
  using Converter = std::unique_ptr<void, int (*)(void*)>;

  Converter open() const;
  std::string convert(std::string_view block, bool last);

  std::string encoding_;
  /// Null for UTF-8.
  Converter converter_{nullptr, nullptr};
  /// How far to step over bytes that are no character.
  std::size_t unit_bytes_ = 1;
  /// The start of a character that the next block ends.
  std::string pending_;
  bool started_ = false;
};

/// Bytes that are not text in the file's encoding.
struct UndecodableText : InputError {
  UndecodableText(const std::string& message, std::int64_t lines)
      : InputError(message), lines_before(lines) {}

  /// Line ends in the checked text before those bytes.
  std::int64_t lines_before;
};

/// Throws UndecodableText unless `text`, which was read as `encoding`, is UTF-8 without NUL bytes.
void check_decoded(std::string_view text, std::string_view encoding);

}  // namespace graft
