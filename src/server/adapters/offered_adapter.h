#pragma once

#include "fabric/store_client.h"
#include "server/adapters/served_adapter.h"

namespace graft::server {

/// An adapter that a store holds ready to be read, once, in one of two ways.
class OfferedAdapter {
 public:
  /// Messages call it `source`. `store` must outlive it.
  OfferedAdapter(const fabric::StoreClient& store, fabric::Opening opening, std::string source,
                 PeerRevision revision);
  OfferedAdapter(const OfferedAdapter&) = delete;
  OfferedAdapter& operator=(const OfferedAdapter&) = delete;
  ~OfferedAdapter();

  /// Into memory. Throws TransferError.
  std::shared_ptr<const PulledAdapter> pull();

  /// Whether each of its tensors is a factor that lands as it is, so that `land` may be called.
  bool check_for_landing(AdapterLoader& loader, const SlotLayout& layout);

  /// From the bounce buffer straight into a slot, which holds nothing of use if it throws:
  /// TransferError, or InputError for values that are not finite.
  std::shared_ptr<const ServedAdapter> land(SlotPool& pool, Index slot);

 private:
  struct Place {
    std::size_t pair = 0;
    LoraAbKind kind = LoraAbKind::A;
  };

  const fabric::StoreClient& store_;
  fabric::Opening opening_;
  std::string source_;
  Provenance provenance_;
  /// A store that has failed is not waited for again.
  bool read_is_unfinished_ = false;
  std::optional<CheckedAdapter> checked_;
  /// For each of the manifest's tensors.
  std::vector<Place> places_;
};

}  // namespace graft::server
