#include "server/adapters/offered_adapter.h"

namespace graft::server {

OfferedAdapter::OfferedAdapter(const fabric::StoreClient& store, fabric::Opening opening,
                               std::string source, PeerRevision revision)
    : store_(store),
      opening_(std::move(opening)),
      source_(std::move(source)),
      provenance_{.revision = std::move(revision)} {}

OfferedAdapter::~OfferedAdapter() {
  if (!read_is_unfinished_) store_.close(opening_.offer);
}

std::shared_ptr<const PulledAdapter> OfferedAdapter::pull() {
  read_is_unfinished_ = true;
  fabric::AdapterImage image = store_.puller().pull(opening_);
  read_is_unfinished_ = false;
  return std::make_shared<const PulledAdapter>(
      PulledAdapter{std::move(image), source_, provenance_});
}

// The adapter is resolved against memory that is never filled. Whatever needs the values makes
// copies of them, which then point elsewhere; only a tied embedding is compared without one.
bool OfferedAdapter::check_for_landing(AdapterLoader& loader, const SlotLayout& layout) try {
  const std::vector<fabric::ManifestTensor>& tensors = opening_.manifest.tensors;
  for (const fabric::ManifestTensor& tensor : tensors) {
    // Experts' factors lie in another order in PEFT's files than in a slot.
    if (!tensor.kind || tensor.module.find(".experts") != std::string::npos) return false;
  }
  fabric::check_room(opening_.manifest.bytes);
  const PulledAdapter outline{
      {opening_.manifest, allocate_host(opening_.manifest.bytes)}, source_, provenance_};
  AdapterData adapter = loader.read(outline);
  if (!adapter.saved.empty() || 2 * adapter.pairs.size() != tensors.size() ||
      adapter.pairs.front().module == 0) {
    return false;
  }

  std::map<const std::byte*, std::size_t> by_start;
  for (const fabric::ManifestTensor& tensor : tensors) {
    by_start.emplace(outline.image.memory.get() + tensor.offset, by_start.size());
  }
  places_.resize(tensors.size());
  for (std::size_t pair = 0; pair < adapter.pairs.size(); ++pair) {
    const auto a = by_start.find(adapter.pairs[pair].a.bytes.data());
    const auto b = by_start.find(adapter.pairs[pair].b.bytes.data());
    if (a == by_start.end() || b == by_start.end()) return false;
    places_[a->second] = {pair, LoraAbKind::A};
    places_[b->second] = {pair, LoraAbKind::B};
  }
  const Digest digest =
      layout.check_shapes(adapter, [&](ModuleId /*id*/, const StoredTensor& factor) {
        return tensors[by_start.at(factor.bytes.data())].checksum;
      });
  checked_ = loader.accept(outline, std::move(adapter), digest);
  return true;
} catch (const InputError&) {
  // The manifest may be at fault, and not the adapter. Pulling it whole will tell.
  return false;
}

std::shared_ptr<const ServedAdapter> OfferedAdapter::land(SlotPool& pool, Index slot) {
  const AdapterData& adapter = checked_.value().data;
  checked_->served->loras = pool.begin_landing(slot, adapter);
  // A value that is not finite may be damage, which the checksum will tell.
  std::exception_ptr refusal;
  const auto land_part = [&](std::size_t tensor, Index skipped, std::span<const std::byte> bytes) {
    const DType type = opening_.manifest.tensors[tensor].type;
    const FactorPart part{type, bytes, skipped / float_bytes(type, 1)};
    const LoraPair& pair = adapter.pairs[places_[tensor].pair];
    try {
      if (!refusal) pool.layout().check_finite(pair.module, part);
      if (!refusal) pool.land_part(slot, pair, places_[tensor].kind, part);
    } catch (const InputError&) {
      refusal = std::current_exception();
    }
  };
  read_is_unfinished_ = true;
  store_.puller().read(opening_, land_part);
  read_is_unfinished_ = false;
  if (refusal) std::rethrow_exception(refusal);
  pool.end_landing(slot);
  return checked_->served;
}

}  // namespace graft::server
