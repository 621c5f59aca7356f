#include "data/spill_file.h"

#include "platform/error.h"

namespace graft {

void SpillFile::append(std::span<const std::uint32_t> entry) {
  constexpr std::size_t kBufferWords = std::size_t{64} << 10;
  if (unwritten_.size() + entry.size() > (file_ ? kBufferWords : kMaxWordsInMemory)) spill();
  unwritten_.insert(unwritten_.end(), entry.begin(), entry.end());
  offsets_.push_back(offsets_.back() + entry.size());
}

void SpillFile::spill() {
  try {
    if (!file_) file_.emplace(temporary_folder() / "graft-tokens", OpenFile::Mode::Temporary);
    file_->write(std::as_bytes(std::span(unwritten_)));
  } catch (const Error& error) {
    fail("{}; set TMPDIR to a folder with room for the data's tokens", error.what());
  }
  unwritten_ = std::vector<std::uint32_t>();
}

std::vector<std::uint32_t> SpillFile::read(std::int64_t index) const {
  ensure(index >= 0 && index + 1 < std::ssize(offsets_), "an entry of the spill file");
  const std::int64_t first = offsets_[index];
  const std::int64_t size = offsets_[index + 1] - first;
  if (const std::int64_t from_end = offsets_.back() - first; from_end <= std::ssize(unwritten_)) {
    return {unwritten_.end() - from_end, unwritten_.end() - from_end + size};
  }
  std::vector<std::uint32_t> entry(size);
  file_->read_at(first * std::int64_t{sizeof(std::uint32_t)},
                 std::as_writable_bytes(std::span(entry)));
  return entry;
}

}  // namespace graft
