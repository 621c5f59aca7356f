#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "fabric/protocol.h"
#include "fabric/transport.h"
#include "platform/error.h"
#include "platform/shared_library.h"
#include "platform/socket.h"

namespace graft::fabric {
namespace {

// libfabric's few functions that are not inline.
struct Library {
  decltype(&::fi_getinfo) getinfo;
  decltype(&::fi_freeinfo) freeinfo;
  decltype(&::fi_dupinfo) dupinfo;
  decltype(&::fi_fabric) fabric;
  decltype(&::fi_strerror) strerror;
};

constexpr std::uint32_t kApiVersion = FI_VERSION(1, 11);

struct KnownProvider {
  Fabric kind;
  const char* name;
};

// From 1.18 on, tcp needs no layer above it, and then speaks another protocol.
constexpr std::array kProviders = {
    KnownProvider{Fabric::Efa, "efa"}, KnownProvider{Fabric::Verbs, "verbs;ofi_rxm"},
    KnownProvider{Fabric::Tcp, "tcp"}, KnownProvider{Fabric::Tcp, "tcp;ofi_rxm"},
    KnownProvider{Fabric::Shm, "shm"}};

// verbs' registration cache registers all memory as writable by others, which fails for an image's
// read-only pages. Only the environment turns it off, and libfabric reads that in its first call.
// FI_MR_CACHE_MAX_COUNT=0 would also keep shm and efa from opening beside a GPU.
void start_without_registration_cache(const Library& functions) {
  constexpr const char* kVariable = "FI_MR_CACHE_MONITOR";
  const char* given = std::getenv(kVariable);
  const std::optional<std::string> kept = given != nullptr ? std::optional(given) : std::nullopt;
  fi_info* hints = functions.dupinfo(nullptr);
  if (hints == nullptr) throw std::bad_alloc();
  hints->fabric_attr->prov_name = ::strdup("shm");
  ::setenv(kVariable, "disabled", 1);
  fi_info* found = nullptr;
  if (functions.getinfo(kApiVersion, nullptr, nullptr, 0, hints, &found) == 0) {
    functions.freeinfo(found);
  }
  // Programs that this one starts keep their cache.
  kept ? ::setenv(kVariable, kept->c_str(), 1) : ::unsetenv(kVariable);
  functions.freeinfo(hints);
}

Library load() {
  const SharedLibrary file(
      {"libfabric.so.1"},
      "moving adapters needs libfabric; install 1.11 or later, such as Debian's libfabric1");
  Library functions{};
  file.bind(functions.getinfo, "fi_getinfo");
  file.bind(functions.freeinfo, "fi_freeinfo");
  file.bind(functions.dupinfo, "fi_dupinfo");
  file.bind(functions.fabric, "fi_fabric");
  file.bind(functions.strerror, "fi_strerror");
  start_without_registration_cache(functions);
  return functions;
}

// Loads it on first use: that takes a fifth of a second, which other commands should not pay.
// Throws InputError if it is not installed.
const Library& library() {
  static const Library kLoaded = load();
  return kLoaded;
}

// Throws Error, naming `what`, if `result` is one of libfabric's errors.
void check(long result, const char* what) {
  if (result >= 0) return;
  fail("libfabric cannot {}: {}", what, library().strerror(static_cast<int>(-result)));
}

struct Closer {
  void operator()(fi_info* info) const { library().freeinfo(info); }
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};

template <class Object>
using Owned = std::unique_ptr<Object, Closer>;

// What Graft needs, and each of the providers' rules that it can follow.
Owned<fi_info> hints_for(const std::string& provider) {
  Owned<fi_info> hints(library().dupinfo(nullptr));
  if (!hints) throw std::bad_alloc();
  hints->caps = FI_RMA | FI_READ | FI_REMOTE_READ;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  hints->fabric_attr->prov_name = ::strdup(provider.c_str());
  // From 2.1 on `efa-direct` comes first, whose target must know the reader's address beforehand.
  if (provider == "efa") hints->fabric_attr->name = ::strdup("efa");
  return hints;
}

// The provider of that full name, or null. An empty `local_host` takes any interface.
Owned<fi_info> describe(const std::string& provider, const std::string& local_host) {
  const bool anywhere = local_host.empty();
  fi_info* first = nullptr;
  if (library().getinfo(kApiVersion, anywhere ? nullptr : local_host.c_str(), nullptr,
                        anywhere ? 0 : FI_SOURCE, hints_for(provider).get(), &first) != 0) {
    return nullptr;
  }
  const Owned<fi_info> all(first);
  for (const fi_info* info = first; info != nullptr; info = info->next) {
    if (provider == info->fabric_attr->prov_name &&
        info->domain_attr->mr_key_size <= sizeof(std::uint64_t)) {
      return Owned<fi_info>(library().dupinfo(info));
    }
  }
  return nullptr;
}

constexpr std::size_t kMaxReads = 16;
// For a provider that has nothing to wait on.
constexpr std::chrono::microseconds kNap{50};

template <class Object, class Open>
Owned<Object> make(const char* what, const Open& open) {
  Object* object = nullptr;
  check(open(&object), what);
  return Owned<Object>(object);
}

class OpenDomain final : public Domain, public std::enable_shared_from_this<OpenDomain> {
 public:
  explicit OpenDomain(Owned<fi_info> info)
      : info_(std::move(info)),
        fabric_(make<fid_fabric>(
            "open its fabric",
            [&](auto** out) { return library().fabric(info_->fabric_attr, out, nullptr); })),
        domain_(make<fid_domain>("open its domain", [&](auto** out) {
          return fi_domain(fabric_.get(), info_.get(), out, nullptr);
        })) {}

  fi_info& info() const { return *info_; }
  fid_domain* get() const { return domain_.get(); }

  std::unique_ptr<Registration> register_memory(std::span<const std::byte> memory,
                                                Access access) override;
  std::unique_ptr<Endpoint> open_endpoint() override;

 private:
  Owned<fi_info> info_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
};

class Region final : public Registration {
 public:
  Region(std::shared_ptr<OpenDomain> domain, std::span<const std::byte> memory,
         Domain::Access access)
      : domain_(std::move(domain)), memory_(memory) {
    const std::uint64_t rights = access == Domain::Access::ReadInto ? FI_READ : FI_REMOTE_READ;
    region_ = make<fid_mr>("register memory (see `ulimit -l`)", [&](auto** out) {
      return fi_mr_reg(domain_->get(), memory.data(), memory.size(), rights, 0, random_key(), 0,
                       out, nullptr);
    });
  }

  RemoteMemory remote() const override {
    const bool by_address = (domain_->info().domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
    return {by_address ? reinterpret_cast<std::uintptr_t>(memory_.data()) : 0,
            fi_mr_key(region_.get())};
  }

  void* descriptor() const { return fi_mr_desc(region_.get()); }

 private:
  // Unless the provider makes its own, the key is all that guards the memory.
  std::uint64_t random_key() const {
    const std::uint64_t key = random_word();
    const std::size_t bytes = domain_->info().domain_attr->mr_key_size;
    return bytes == 0 ? key : key >> (8 * (sizeof key - bytes));
  }

  std::shared_ptr<OpenDomain> domain_;
  std::span<const std::byte> memory_;
  Owned<fid_mr> region_;
};

class OpenEndpoint final : public Endpoint {
 public:
  explicit OpenEndpoint(std::shared_ptr<OpenDomain> domain) : domain_(std::move(domain)) {
    queue_ = make<fid_cq>("open a completion queue", [&](auto** out) {
      fi_cq_attr wanted{.format = FI_CQ_FORMAT_CONTEXT, .wait_obj = FI_WAIT_FD};
      can_wait_ = fi_cq_open(domain_->get(), &wanted, out, nullptr) == 0;
      wanted.wait_obj = FI_WAIT_NONE;
      return can_wait_ ? 0 : fi_cq_open(domain_->get(), &wanted, out, nullptr);
    });
    peers_ = make<fid_av>("open an address vector", [&](auto** out) {
      fi_av_attr wanted{.type = domain_->info().domain_attr->av_type};
      return fi_av_open(domain_->get(), &wanted, out, nullptr);
    });
    endpoint_ = make<fid_ep>("open an endpoint", [&](auto** out) {
      return fi_endpoint(domain_->get(), &domain_->info(), out, nullptr);
    });
    check(fi_ep_bind(endpoint_.get(), &peers_->fid, 0), "bind an address vector");
    check(fi_ep_bind(endpoint_.get(), &queue_->fid, FI_TRANSMIT | FI_RECV), "bind a queue");
    check(fi_enable(endpoint_.get()), "enable an endpoint");
    std::size_t size = address_.size();
    check(fi_getname(&endpoint_->fid, address_.data(), &size), "name an endpoint");
    address_.resize(size);
  }

  OpenEndpoint(const OpenEndpoint&) = delete;
  OpenEndpoint& operator=(const OpenEndpoint&) = delete;

  // rxm over tcp follows a null pointer if it is closed with a read half received, as of 1.17. It
  // does survive a broken connection, so reads that will not end are made to fail.
  ~OpenEndpoint() override {
    if (std::string_view(domain_->info().fabric_attr->prov_name) != "tcp;ofi_rxm") return;
    if (reads_end_within(std::chrono::milliseconds(200))) return;
    // libfabric does not tell which socket is an endpoint's, so other reads from that peer fail
    // too.
    break_connections_to(addresses_[last_peer_]);
    // Better lost than the process.
    if (!reads_end_within(std::chrono::seconds(2))) std::ignore = endpoint_.release();
  }

  Address address() const override { return address_; }

  std::size_t max_reads() const override {
    return std::clamp<std::size_t>(domain_->info().tx_attr->size, 1, kMaxReads);
  }

  std::size_t max_read_bytes() const override { return domain_->info().ep_attr->max_msg_size; }

  std::uint64_t add_peer(const Address& address) override {
    // libfabric takes no length: it reads as far as the format says, or to a zero.
    Address padded = address;
    padded.resize(kMaxAddressBytes + 1);
    fi_addr_t peer = FI_ADDR_NOTAVAIL;
    if (!has_own_format(address) ||
        fi_av_insert(peers_.get(), padded.data(), 1, &peer, 0, nullptr) != 1) {
      throw TransferError("its endpoint's address is not one that this side can reach");
    }
    addresses_[peer] = address;
    return peer;
  }

  bool start(const Read& read) override {
    const long result = fi_read(endpoint_.get(), read.to.data(), read.to.size(),
                                static_cast<const Region*>(read.registration)->descriptor(),
                                read.peer, read.from.base, read.from.key, &contexts_.at(read.tag));
    if (result != 0 && result != -FI_EAGAIN) fail_read(static_cast<int>(-result));
    if (result != 0) return false;
    ++reads_under_way_;
    last_peer_ = read.peer;
    return true;
  }

  std::span<const std::size_t> progress(std::chrono::milliseconds patience) override {
    std::array<fi_cq_entry, kMaxReads> entries{};
    const long count = can_wait_ ? fi_cq_sread(queue_.get(), entries.data(), entries.size(),
                                               nullptr, static_cast<int>(patience.count()))
                                 : fi_cq_read(queue_.get(), entries.data(), entries.size());
    if (count == -FI_EAVAIL) {
      fi_cq_err_entry error{};
      fi_cq_readerr(queue_.get(), &error, 0);
      --reads_under_way_;
      fail_read(error.err);
    }
    if (count <= 0) {
      const bool is_quiet =
          count == 0 || count == -FI_EAGAIN || count == -FI_EINTR || count == -FI_ETIMEDOUT;
      if (!is_quiet) fail_read(static_cast<int>(-count));
      if (!can_wait_) std::this_thread::sleep_for(kNap);
      return {};
    }
    reads_under_way_ -= count;
    for (long i = 0; i < count; ++i) {
      ended_.at(i) = static_cast<fi_context2*>(entries.at(i).op_context) - contexts_.data();
    }
    return std::span(ended_).first(count);
  }

 private:
  bool reads_end_within(std::chrono::milliseconds time) {
    const auto deadline = std::chrono::steady_clock::now() + time;
    while (reads_under_way_ > 0 && std::chrono::steady_clock::now() < deadline) {
      fi_cq_err_entry entry{};
      const long count = fi_cq_read(queue_.get(), &entry, 1);
      if (count == 1 || (count == -FI_EAVAIL && fi_cq_readerr(queue_.get(), &entry, 0) == 1)) {
        --reads_under_way_;
      } else {
        std::this_thread::sleep_for(kNap);
      }
    }
    return reads_under_way_ <= 0;
  }

  bool has_own_format(const Address& address) const {
    const std::uint32_t format = domain_->info().addr_format;
    if (format == FI_ADDR_STR) return address.size() <= kMaxAddressBytes;
    const bool has_family = format == FI_SOCKADDR || format == FI_SOCKADDR_IN ||
                            format == FI_SOCKADDR_IN6 || format == FI_SOCKADDR_IB;
    return address.size() == address_.size() &&
           (!has_family || std::equal(address.begin(), address.begin() + 2, address_.begin()));
  }

  [[noreturn]] static void fail_read(int error) {
    throw TransferError(
        fmt::format("a read failed ({}): it has stopped, or did not take the memory key",
                    library().strerror(error)));
  }

  std::shared_ptr<OpenDomain> domain_;
  bool can_wait_ = false;
  std::map<std::uint64_t, Address> addresses_;
  /// They all go to one peer.
  long reads_under_way_ = 0;
  std::uint64_t last_peer_ = 0;
  Address address_ = Address(kMaxAddressBytes);
  std::array<fi_context2, kMaxReads> contexts_{};
  std::array<std::size_t, kMaxReads> ended_{};
  Owned<fid_cq> queue_;
  Owned<fid_av> peers_;
  Owned<fid_ep> endpoint_;
};

std::unique_ptr<Registration> OpenDomain::register_memory(std::span<const std::byte> memory,
                                                          Access access) {
  return std::make_unique<Region>(shared_from_this(), memory, access);
}

std::unique_ptr<Endpoint> OpenDomain::open_endpoint() {
  return std::make_unique<OpenEndpoint>(shared_from_this());
}

}  // namespace

std::vector<std::string> find_providers(Fabric kind) {
  std::vector<std::string> names;
  for (const KnownProvider& known : kProviders) {
    const bool wanted = kind == Fabric::Auto ? known.kind != Fabric::Shm : known.kind == kind;
    if (wanted && describe(known.name, "")) names.emplace_back(known.name);
  }
  if (!names.empty()) return names;
  fail_input(
      "libfabric has no provider {} on this machine; `fi_info -t FI_EP_RDM` lists those that it "
      "has, and FI_PROVIDER, if set, hides the others",
      kind == Fabric::Auto ? "for efa, verbs or tcp"
                           : spell_options("of the kind that @fabric names"));
}

std::string host_of(const std::string& provider, const Address& address) {
  return provider.starts_with("tcp") || provider.starts_with("verbs") ? numeric_host(address) : "";
}

std::shared_ptr<Domain> open_domain(const std::string& provider, const std::string& local_host) {
  const bool is_tcp = provider.starts_with("tcp");
  Owned<fi_info> info;
  if (is_tcp || provider.starts_with("verbs")) info = describe(provider, local_host);
  // An RDMA card is seldom the one that HTTP goes over.
  if (!info && !is_tcp) info = describe(provider, "");
  if (!info) fail("libfabric's provider {} has no interface for {}", provider, local_host);
  return std::make_shared<OpenDomain>(std::move(info));
}

}  // namespace graft::fabric
