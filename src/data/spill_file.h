#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "platform/file.h"

namespace graft {

/// A list of entries kept in an unnamed temporary file, so that nothing is left however the process
/// ends. Once flushed, it may be read from many threads.
class SpillFile {
 public:
  SpillFile();

  void append(std::span<const std::uint32_t> entry);
  void flush();

  std::vector<std::uint32_t> read(std::int64_t index) const;

 private:
  Path folder_;
  FileDescriptor file_;
  std::vector<std::uint32_t> unwritten_;
  /// Where each entry begins and the last one ends, in words. A deque grows without a second copy.
  std::deque<std::uint64_t> offsets_{0};
};

}  // namespace graft
