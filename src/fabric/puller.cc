#include "fabric/puller.h"

#include <cstring>

#include "base/units.h"
#include "platform/error.h"
#include "platform/machine.h"

namespace graft::fabric {
namespace {

constexpr std::size_t kMaxIdleReaders = 4;

// Cuts what arrives into parts of tensors.
class Unpacker {
 public:
  Unpacker(const Manifest& manifest, Puller::Sink sink) : tensors_(manifest.tensors), sink_(sink) {}

  void add(std::span<const std::byte> chunk) {
    const Index start = std::exchange(position_, position_ + std::ssize(chunk));
    for (; next_ < tensors_.size() && tensors_[next_].offset < position_; ++next_) {
      const ManifestTensor& tensor = tensors_[next_];
      const Index first = std::max(tensor.offset, start);
      const Index end = tensor.offset + tensor.bytes();
      const auto part = chunk.subspan(first - start, std::min(end, position_) - first);
      checksummer_.add(part);
      sink_(next_, first - tensor.offset, part);
      if (end > position_) return;
      if (checksummer_.finish() != tensor.checksum) {
        throw TransferError(
            fmt::format("tensor '{:.200}' does not match its checksum", tensor.name));
      }
    }
  }

 private:
  std::span<const ManifestTensor> tensors_;
  Puller::Sink sink_;
  std::size_t next_ = 0;
  Index position_ = 0;
  Checksummer checksummer_;
};

}  // namespace

void check_room(Index bytes) {
  constexpr Index kSmall = Index{1} << 27;
  if (bytes <= kSmall || bytes <= available_memory()) return;
  throw TransferError(fmt::format("the adapter takes {} of memory, and {} is free",
                                  format_bytes(bytes), format_bytes(available_memory())));
}

std::unique_ptr<Reader> Puller::take_reader(Domain& domain, const Offer& offer) {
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
  const auto& [offer, manifest, local_host] = opening;
  room_.acquire();
  const std::shared_ptr<void> turn(nullptr, [this](void* /*nothing*/) { room_.release(); });
  Unpacker unpacker(manifest, sink);
  std::unique_ptr<Reader> reader = take_reader(domain, offer);
  reader->read(offer, manifest.bytes, timeout_,
               [&](std::span<const std::byte> chunk) { unpacker.add(chunk); });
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
