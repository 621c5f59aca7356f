#pragma once

#include <map>

#include "backend/cuda/side_stream.h"
#include "backend/transfers.h"

namespace graft::cuda {

/// What moves between the host and a GPU. Each direction has a CUDA stream, as it has an engine.
class Memory final : public Transfers {
 public:
  explicit Memory(const std::shared_ptr<Queue>& queue);

  /// Bytes that are on the device already are not copied again.
  Buffer upload(std::span<const std::byte> bytes);

  Buffer allocate_pinned(Index bytes) override;
  Ticket start_upload(std::span<const std::byte> from, std::byte* to) override;
  Ticket start_download(const std::byte* from, std::span<std::byte> to) override;
  void hold_operations_for(Ticket ticket) override;
  void wait(Ticket ticket) override;

 private:
  /// A ticket's lowest bit is its direction.
  enum Direction : std::uint8_t { Up, Down };

  std::shared_ptr<Queue> queue_;
  std::array<std::shared_ptr<SideStream>, 2> streams_;
  std::mutex mutex_;
  std::map<std::pair<const std::byte*, std::size_t>, std::weak_ptr<std::byte>> shared_;
  std::size_t live_at_last_sweep_ = 0;
};

}  // namespace graft::cuda
