#include "backend/cuda/tables.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

namespace graft::cuda {

Tables::Chunk& Tables::chunk_with_room(Index bytes) {
  constexpr Index kChunkBytes = 16 << 20;
  for (Chunk& chunk : chunks_) {
    if (chunk.used + bytes <= chunk.capacity) return chunk;
  }
  const Index capacity = std::max(kChunkBytes, bytes);
  chunks_.push_back({context_.allocate_pinned(capacity), context_.allocate(capacity), capacity});
  return chunks_.back();
}

const std::byte* Tables::add(std::span<const std::byte> bytes) {
  for (const auto& [host, device] : recent_) {
    if (host.size() == bytes.size() && std::memcmp(host.data(), bytes.data(), bytes.size()) == 0) {
      return device;
    }
  }
  // A list that grows a little leaves the later ones in place, so a step's graph still fits.
  constexpr std::size_t kMinRoom = 256;
  const auto room = static_cast<Index>(std::bit_ceil(std::max(bytes.size(), kMinRoom)));
  Chunk& chunk = chunk_with_room(room);
  const Index start = std::exchange(chunk.used, chunk.used + room);
  std::memcpy(chunk.host.get() + start, bytes.data(), bytes.size());
  recent_[added_++ % recent_.size()] = {{chunk.host.get() + start, bytes.size()},
                                        chunk.device.get() + start};
  return chunk.device.get() + start;
}

void Tables::send(CUstream stream) {
  for (Chunk& chunk : chunks_) {
    const Index start = std::exchange(chunk.sent, chunk.used);
    if (start == chunk.used) continue;
    check(driver().cuMemcpyHtoDAsync(device_address(chunk.device.get() + start),
                                     chunk.host.get() + start, chunk.used - start, stream),
          "copy");
  }
}

Index Tables::bytes() const {
  Index all = 0;
  for (const Chunk& chunk : chunks_) all += chunk.used;
  return all;
}

void Tables::clear() {
  for (Chunk& chunk : chunks_) chunk.used = chunk.sent = 0;
  recent_ = {};
  added_ = 0;
}

}  // namespace graft::cuda
