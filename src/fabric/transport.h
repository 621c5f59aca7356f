#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graft/error.h"
#include "graft/options.h"

// One-sided reads, as libfabric offers them.
namespace graft::fabric {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Address = std::vector<std::uint8_t>;

inline constexpr std::size_t kMaxAddressBytes = 256;

/// The other side, or the way to it, has failed. Another peer or another try may do better.
class TransferError : public Error {
 public:
  using Error::Error;
};

/// What a reader needs to know of another's memory.
struct RemoteMemory {
  /// What its first byte is called: an address or 0, by the provider's rule.
  std::uint64_t base = 0;
  std::uint64_t key = 0;
};

/// Memory stays registered for as long as this lives.
class Registration {
 public:
  virtual ~Registration() = default;
  virtual RemoteMemory remote() const = 0;
};

/// One thread uses it at a time. Only closing it ends the reads under way, on either side, so
/// their memory must outlive it.
class Endpoint {
 public:
  struct Read {
    /// Below `max_reads`, and not that of another read under way.
    std::size_t tag = 0;
    std::span<std::byte> to;
    const Registration* registration = nullptr;
    std::uint64_t peer = 0;
    RemoteMemory from;
  };

  virtual ~Endpoint() = default;

  virtual Address address() const = 0;
  virtual std::size_t max_reads() const = 0;
  virtual std::size_t max_read_bytes() const = 0;

  /// Throws TransferError if it is no address of this provider.
  virtual std::uint64_t add_peer(const Address& address) = 0;

  /// False if the provider must make progress first.
  virtual bool start(const Read& read) = 0;

  /// Drives both this side's reads and other sides' reads of this one, and may wait that long for
  /// one of the former. Gives the tags of those that ended. Throws TransferError if one failed.
  virtual std::span<const std::size_t> progress(std::chrono::milliseconds patience) = 0;
};

/// One provider on one interface. Any thread may use it. What it makes keeps it alive.
class Domain {
 public:
  enum class Access : std::uint8_t { ReadInto, ReadByOthers };

  virtual ~Domain() = default;
  virtual std::unique_ptr<Registration> register_memory(std::span<const std::byte> memory,
                                                        Access access) = 0;
  virtual std::unique_ptr<Endpoint> open_endpoint() = 0;
};

/// The full names, such as "tcp;ofi_rxm", of the providers of that kind on this machine, the best
/// first. Two sides must use the same. Throws InputError if there is none, or no libfabric.
std::vector<std::string> find_providers(Fabric kind);

/// On the interface that has the IP address `local_host`, if the provider goes by such addresses.
std::shared_ptr<Domain> open_domain(const std::string& provider, const std::string& local_host);

/// The IP address in an endpoint's address. Empty for a provider that has none.
std::string host_of(const std::string& provider, const Address& address);

}  // namespace graft::fabric
