#include "fabric/reader.h"

#include <array>
#include <bit>

#include "base/units.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft::fabric {
namespace {

constexpr std::size_t kBounceBytes = Reader::kChunks * Reader::kChunkBytes;
constexpr std::size_t kMaxPeers = 64;
// A connection that is being made wakes nobody.
constexpr std::chrono::milliseconds kPatience{1};

}  // namespace

Reader::Reader(Domain& domain)
    : domain_(domain),
      bounce_(allocate_host(kBounceBytes)),
      registration_(
          domain.register_memory({bounce_.get(), kBounceBytes}, Domain::Access::ReadInto)),
      endpoint_(domain.open_endpoint()) {}

bool Reader::can_reach(const Offer& offer) const {
  if (const auto known = peers_.find(offer.address); known != peers_.end()) {
    return known->second.endpoint == offer.endpoint;
  }
  // An endpoint turns down a second connection from the same one.
  const auto is_same = [&](const auto& peer) { return peer.second.endpoint == offer.endpoint; };
  return peers_.size() < kMaxPeers && std::ranges::none_of(peers_, is_same);
}

std::uint64_t Reader::handle_of(const Offer& offer) {
  if (const auto known = peers_.find(offer.address); known != peers_.end()) {
    return known->second.handle;
  }
  const std::uint64_t handle = endpoint_->add_peer(offer.address);
  peers_[offer.address] = {offer.endpoint, handle};
  return handle;
}

void Reader::read(const Offer& offer, Index bytes, Seconds timeout, Sink sink) {
  const std::uint64_t peer = handle_of(offer);
  const auto depth = static_cast<Index>(std::min(kChunks, endpoint_->max_reads()));
  // A power of two, so that no value is cut.
  const auto size = static_cast<Index>(
      std::bit_floor(std::min<std::size_t>(kChunkBytes, endpoint_->max_read_bytes())));
  const auto place_of = [&](Index chunk) {
    return std::span(bounce_.get() + chunk % depth * size, std::min(size, bytes - chunk * size));
  };
  const Index chunks = ceil_div(bytes, size);
  const Clock::time_point start = Clock::now();
  Clock::time_point heard = start;
  // Reads may end in any order.
  std::array<bool, kChunks> arrived{};
  for (Index started = 0, taken = 0; taken < chunks;) {
    while (started < std::min(chunks, taken + depth) &&
           endpoint_->start({static_cast<std::size_t>(started % depth),
                             place_of(started),
                             registration_.get(),
                             peer,
                             {offer.memory.base + started * size, offer.memory.key}})) {
      ++started;
    }
    if (std::exchange(arrived.at(taken % depth), false)) {
      sink(place_of(taken++));
      continue;
    }
    const std::span<const std::size_t> ended = endpoint_->progress(kPatience);
    for (const std::size_t tag : ended) arrived.at(tag) = true;
    const Clock::time_point now = Clock::now();
    if (!ended.empty()) heard = now;
    if (now - heard <= timeout && now - start <= offer_time(bytes)) continue;
    throw TransferError(fmt::format(
        "{} of {} had come over {} when {}", format_bytes(taken * size), format_bytes(bytes),
        offer.provider,
        now - heard > timeout
            ? fmt::format("nothing more came for {:g} s; it has stopped, or its port is blocked",
                          timeout.count())
            : fmt::format("the {:.0f} s for the whole were up", offer_time(bytes).count())));
  }
}

}  // namespace graft::fabric
