#pragma once

#include <array>
#include <vector>

#include "backend/cuda/context.h"

namespace graft::cuda {

/// The lists that operations bring from the host: ids, spans, pages. They gather in pinned memory,
/// and go to the device in one copy ahead of the kernels that read them.
class Tables {
 public:
  explicit Tables(Context& context) : context_(context) {}

  /// Where the bytes will lie on the device. Every layer brings the same lists, so recent ones are
  /// found again.
  const std::byte* add(std::span<const std::byte> bytes);
  void send(CUstream stream);

  Index bytes() const;
  /// Nothing that was sent may still be under way, or wanted.
  void clear();

 private:
  struct Chunk {
    Buffer host;
    Buffer device;
    Index capacity = 0;
    Index used = 0;
    Index sent = 0;
  };

  struct Entry {
    std::span<const std::byte> host;
    const std::byte* device = nullptr;
  };

  Chunk& chunk_with_room(Index bytes);

  Context& context_;
  std::vector<Chunk> chunks_;
  std::array<Entry, 16> recent_;
  std::size_t added_ = 0;
};

}  // namespace graft::cuda
