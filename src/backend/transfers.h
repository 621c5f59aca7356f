#pragma once

#include <cstdint>
#include <span>

#include "backend/backend.h"
#include "base/function_ref.h"

namespace graft {

/// Copies between the host and a device with a memory of its own. Each begins when the operations
/// called before it have run, and goes on beside later ones. Any thread may call these.
class Transfers {
 public:
  /// Names a copy that has started. 0 is one that has ended.
  using Ticket = std::uint64_t;

  virtual ~Transfers() = default;

  /// Zeroed host memory. Only copies from or to such memory leave the caller free meanwhile.
  virtual Buffer allocate_pinned(Index bytes) = 0;

  virtual Ticket start_upload(std::span<const std::byte> from, std::byte* to) = 0;
  virtual Ticket start_download(const std::byte* from, std::span<std::byte> to) = 0;

  /// Later operations wait for the copy. The caller does not.
  virtual void hold_operations_for(Ticket ticket) = 0;
  virtual void wait(Ticket ticket) = 0;
};

/// Copies host bytes into a backend's memory, and waits. Any thread may call it.
void write_bytes(Backend& backend, std::span<const std::byte> from, std::byte* to);

/// Has `fill` write zeroed host memory, which is a backend's zeroed `to` or is then copied there.
void fill_from_host(Backend& backend, std::byte* to, Index bytes,
                    FunctionRef<void(std::byte*)> fill);

/// Brings a dense f32 matrix to the host while later operations run. They must leave it alone.
class Readback {
 public:
  explicit Readback(Backend& backend) : backend_(backend) {}

  /// An absent matrix gives no values.
  void start(const Matrix& from);
  /// The values last until the next `start`.
  std::span<const float> finish();

 private:
  Backend& backend_;
  Buffer memory_;
  Index capacity_ = 0;
  std::span<float> values_;
  Transfers::Ticket ticket_ = 0;
};

}  // namespace graft
