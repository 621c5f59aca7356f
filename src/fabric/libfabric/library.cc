#include "fabric/libfabric/library.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "fabric/transport.h"
#include "platform/error.h"
#include "platform/shared_library.h"
#include "platform/socket.h"

namespace graft::fabric {
namespace {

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

}  // namespace

const Library& library() {
  static const Library kLoaded = load();
  return kLoaded;
}

void check(long result, const char* what) {
  if (result >= 0) return;
  fail("libfabric cannot {}: {}", what, library().strerror(static_cast<int>(-result)));
}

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

}  // namespace graft::fabric
