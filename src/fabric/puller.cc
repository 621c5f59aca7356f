#include "fabric/puller.h"

#include <array>
#include <bit>
#include <cstring>
#include <map>

#include "base/function_ref.h"
#include "base/units.h"
#include "platform/arithmetic.h"
#include "platform/error.h"
#include "platform/machine.h"
#include "tensor/buffer.h"

namespace graft::fabric {

/// An endpoint and its bounce buffer, for one read of remote memory at a time.
class Puller::Reader {
 public:
  /// Gets consecutive parts of the memory, each valid until it returns.
  using Sink = FunctionRef<void(std::span<const std::byte>)>;

  explicit Reader(Domain& domain)
      : domain_(domain),
        bounce_(allocate_host(kBounceBytes)),
        registration_(
            domain.register_memory({bounce_.get(), kBounceBytes}, Domain::Access::ReadInto)),
        endpoint_(domain.open_endpoint()) {}

  const Domain& domain() const { return domain_; }
  /// False if it has known that endpoint or its address as another's, or too many endpoints.
  bool can_reach(const Offer& offer) const {
    if (const auto known = peers_.find(offer.address); known != peers_.end()) {
      return known->second.endpoint == offer.endpoint;
    }
    // An endpoint turns down a second connection from the same one.
    const auto is_same = [&](const auto& peer) { return peer.second.endpoint == offer.endpoint; };
    return peers_.size() < kMaxPeers && std::ranges::none_of(peers_, is_same);
  }

  /// Throws TransferError if a read fails, if none ends for `timeout`, or if the offer's time is
  /// up. Data may still arrive after anything is thrown, so the reader must then be destroyed.
  void read(const Offer& offer, Index bytes, Seconds timeout, Sink sink) {
    if (!peers_.contains(offer.address)) {
      peers_.emplace(offer.address, Peer{offer.endpoint, endpoint_->add_peer(offer.address)});
    }
    const std::uint64_t peer = peers_[offer.address].handle;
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

 private:
  /// Over tcp, eight of half this size take a third longer.
  static constexpr Index kChunkBytes = 512 << 10;
  static constexpr std::size_t kChunks = 4;
  static constexpr std::size_t kBounceBytes = kChunks * kChunkBytes;
  static constexpr std::size_t kMaxPeers = 64;
  // A connection that is being made wakes nobody.
  static constexpr std::chrono::milliseconds kPatience{1};

  struct Peer {
    std::uint64_t endpoint = 0;
    std::uint64_t handle = 0;
  };

  Domain& domain_;
  Buffer bounce_;
  std::unique_ptr<Registration> registration_;
  // Last, so that it closes before the buffer goes.
  std::unique_ptr<Endpoint> endpoint_;
  std::map<Address, Peer> peers_;
};

Puller::Puller(Fabric kind, Seconds timeout) : network_(kind), timeout_(timeout) {}
Puller::~Puller() = default;

void check_room(Index bytes) {
  constexpr Index kSmall = Index{1} << 27;
  if (bytes <= kSmall || bytes <= available_memory()) return;
  throw TransferError(fmt::format("the adapter takes {} of memory, and {} is free",
                                  format_bytes(bytes), format_bytes(available_memory())));
}

std::unique_ptr<Puller::Reader> Puller::take_reader(Domain& domain, const Offer& offer) {
  std::unique_lock lock(mutex_);
  std::erase_if(idle_, [&](const auto& reader) { return !reader->can_reach(offer); });
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(),
                                  [&](const auto& reader) { return &reader->domain() == &domain; });
  if (found == idle_.rend()) {
    lock.unlock();
    return std::make_unique<Reader>(domain);
  }
  std::unique_ptr<Reader> reader = std::move(*found);
  std::erase(idle_, nullptr);
  return reader;
}

void Puller::read(const Opening& opening, Sink sink) {
  const std::string provider = network_.common({&opening.offer.provider, 1}).front();
  try {
    read_over(network_.domain(provider, opening.local_host), opening, sink);
  } catch (const Error& error) {
    throw ProviderError(provider, error.what());
  }
}

void Puller::read_over(Domain& domain, const Opening& opening, Sink sink) {
  constexpr std::size_t kMaxIdleReaders = 4;
  room_.acquire();
  const std::shared_ptr<void> turn(nullptr, [this](void* /*nothing*/) { room_.release(); });
  const std::vector<ManifestTensor>& tensors = opening.manifest.tensors;
  std::size_t next = 0;
  Index position = 0;
  Checksummer checksummer;
  const auto cut_into_tensors = [&](std::span<const std::byte> chunk) {
    const Index start = std::exchange(position, position + std::ssize(chunk));
    for (; next < tensors.size() && tensors[next].offset < position; ++next) {
      const ManifestTensor& tensor = tensors[next];
      const Index first = std::max(tensor.offset, start);
      const Index end = tensor.offset + tensor.bytes();
      const auto part = chunk.subspan(first - start, std::min(end, position) - first);
      checksummer.add(part);
      sink(next, first - tensor.offset, part);
      if (end > position) return;
      if (checksummer.finish() != tensor.checksum) {
        throw TransferError(
            fmt::format("tensor '{:.200}' does not match its checksum", tensor.name));
      }
    }
  };
  std::unique_ptr<Reader> reader = take_reader(domain, opening.offer);
  reader->read(opening.offer, opening.manifest.bytes, timeout_, cut_into_tensors);
  const std::scoped_lock lock(mutex_);
  if (idle_.size() == kMaxIdleReaders) idle_.erase(idle_.begin());
  idle_.push_back(std::move(reader));
}

AdapterImage Puller::pull(const Opening& opening) {
  check_room(opening.manifest.bytes);
  AdapterImage image{opening.manifest, images_.take(opening.manifest.bytes)};
  read(opening, [&](std::size_t tensor, Index skipped, std::span<const std::byte> bytes) {
    std::memcpy(image.memory.get() + image.manifest.tensors[tensor].offset + skipped, bytes.data(),
                bytes.size());
  });
  return image;
}

}  // namespace graft::fabric
