#pragma once

#include <map>

#include "base/function_ref.h"
#include "fabric/protocol.h"
#include "tensor/buffer.h"

namespace graft::fabric {

/// An endpoint and its bounce buffer, for one read of remote memory at a time.
class Reader {
 public:
  /// Over tcp, eight of half this size take a third longer.
  static constexpr Index kChunkBytes = 512 << 10;
  static constexpr std::size_t kChunks = 4;

  /// Gets consecutive parts of the memory, each valid until it returns.
  using Sink = FunctionRef<void(std::span<const std::byte>)>;

  explicit Reader(Domain& domain);

  const Domain& domain() const { return domain_; }
  /// False if it has known that endpoint or its address as another's, or too many endpoints.
  bool can_reach(const Offer& offer) const;

  /// Throws TransferError if a read fails, if none ends for `timeout`, or if the offer's time is
  /// up. Data may still arrive after anything is thrown, so the reader must then be destroyed.
  void read(const Offer& offer, Index bytes, Seconds timeout, Sink sink);

 private:
  struct Peer {
    std::uint64_t endpoint = 0;
    std::uint64_t handle = 0;
  };

  std::uint64_t handle_of(const Offer& offer);

  Domain& domain_;
  Buffer bounce_;
  std::unique_ptr<Registration> registration_;
  // Last, so that it closes before the buffer goes.
  std::unique_ptr<Endpoint> endpoint_;
  std::map<Address, Peer> peers_;
};

}  // namespace graft::fabric
