#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "platform/open_file.h"

namespace graft {

/// A list of entries that stays in memory while it is small, and then moves to an unnamed temporary
/// file. It may be read from many threads.
class SpillFile {
 public:
  /// 8 MiB, which memory plans can leave out.
  static constexpr std::size_t kMaxWordsInMemory = std::size_t{2} << 20;

  void append(std::span<const std::uint32_t> entry);

  std::vector<std::uint32_t> read(std::int64_t index) const;

 private:
  void spill();

  std::optional<OpenFile> file_;
  std::vector<std::uint32_t> unwritten_;
  /// Where each entry begins and the last one ends, in words. A deque grows without a second copy.
  std::deque<std::int64_t> offsets_{0};
};

}  // namespace graft
