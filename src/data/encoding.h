#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "graft/reporter.h"

namespace graft {

/// Turns a file's blocks into UTF-8. UTF-16 and UTF-32 show in the first bytes; between UTF-8 and
/// Windows-1252 the first block beyond ASCII decides. What cannot be decoded comes out as bytes
/// that `check_decoded` refuses, so that the error has a line.
class Transcoder {
 public:
  /// `head` is the first block, which `decode` gets as well. `name` is the file's.
  Transcoder(std::string_view head, std::string name);

  /// `ahead` is the block that follows, and empty at the end.
  std::string decode(std::string_view block, std::string_view ahead, Reporter& reporter);

 private:
  struct CloseConverter {
    void operator()(void* converter) const;
  };

  void open(const char* encoding, std::size_t unit_bytes);
  std::string convert(std::string_view block, bool last);

  std::string name_;
  std::unique_ptr<void, CloseConverter> converter_;
  std::size_t unit_bytes_ = 1;
  /// The start of a character that the next block ends.
  std::string pending_;
  bool decided_ = false;
  bool started_ = false;
};

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// Throws InputError unless `text` is UTF-8 without NUL bytes.
void check_decoded(std::string_view text);

}  // namespace graft
