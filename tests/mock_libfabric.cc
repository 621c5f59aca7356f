// A libfabric that also has the providers in MOCK_PROVIDERS ("efa", "verbs" or both), whose bytes
// go over the real one's tcp. They keep two rules of the real providers:
//  - verbs' registration cache, unless it is off at the first call, takes only writable memory;
//  - efa has the fabric `efa-direct` before `efa`, and reads from a stranger fail there.
// MOCK_FAULT makes their `domain`, `register`, `endpoint` or `read` fail.
#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

namespace {

constexpr const char* kCarrier = "tcp;ofi_rxm";

template <class Function>
Function* real(Function* /*own*/, const char* name) {
  static void* const kLibrary = ::dlopen(REAL_LIBFABRIC, RTLD_NOW);
  return reinterpret_cast<Function*>(::dlsym(kLibrary, name));
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool caches_registrations() {
  static const bool kCaches =
      variable("FI_MR_CACHE_MONITOR") != "disabled" && variable("FI_MR_CACHE_MAX_COUNT") != "0";
  return kCaches;
}

bool fails(std::string_view step) { return variable("MOCK_FAULT") == step; }

bool is_mocked(const char* provider) {
  const std::string_view name = provider != nullptr ? provider : "";
  return (name == "efa" || name == "verbs;ofi_rxm") &&
         variable("MOCK_PROVIDERS").find(name.substr(0, 3)) != std::string_view::npos;
}

void set_text(char*& field, const char* text) {
  std::free(field);
  field = text != nullptr ? ::strdup(text) : nullptr;
}

/// The real provider's description, which no other object holds.
struct Carrier {
  explicit Carrier(const fi_info* mocked) : info(fi_dupinfo(mocked)) {
    set_text(info->fabric_attr->prov_name, kCarrier);
  }
  Carrier(const Carrier&) = delete;
  Carrier& operator=(const Carrier&) = delete;
  ~Carrier() { fi_freeinfo(info); }

  fi_info* info;
};

// The real tables are the same for all objects of a kind.
fi_ops_fabric real_fabric_ops;
fi_ops_domain real_domain_ops;
fi_ops_mr real_mr_ops;

bool is_writable(const void* memory) {
  char byte = *static_cast<const char*>(memory);
  const iovec from{&byte, 1};
  const iovec to{const_cast<void*>(memory), 1};
  return ::process_vm_writev(::getpid(), &from, 1, &to, 1, 0) == 1;
}

template <bool IsVerbs>
int register_memory(fid* domain, const void* memory, size_t size, uint64_t access, uint64_t offset,
                    uint64_t key, uint64_t flags, fid_mr** region, void* context) {
  if (fails("register")) return -FI_ENOMEM;
  const bool writable = is_writable(memory);
  if (IsVerbs && caches_registrations() && !writable) return -FI_EFAULT;
  std::fprintf(stderr, "mock %s: registered %s memory\n", IsVerbs ? "verbs" : "efa",
               writable ? "writable" : "read-only");
  return real_mr_ops.reg(domain, memory, size, access, offset, key, flags, region, context);
}

template <bool IsDirect>
int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** endpoint, void* context) {
  if (fails("endpoint")) return -FI_ENODEV;
  const int result = real_domain_ops.endpoint(domain, Carrier(info).info, endpoint, context);
  if (result != 0 || !(IsDirect || fails("read"))) return result;
  static fi_ops_rma failing = *(*endpoint)->rma;
  failing.read = [](fid_ep*, void*, size_t, void*, fi_addr_t, uint64_t, uint64_t,
                    void*) -> ssize_t { return -FI_EHOSTUNREACH; };
  (*endpoint)->rma = &failing;
  return 0;
}

template <bool IsVerbs, bool IsDirect>
int open_domain(fid_fabric* fabric, fi_info* info, fid_domain** domain, void* context) {
  if (fails("domain")) return -FI_ENODEV;
  const int result = real_fabric_ops.domain(fabric, Carrier(info).info, domain, context);
  if (result != 0) return result;
  static fi_ops_domain ops = real_domain_ops = *(*domain)->ops;
  static fi_ops_mr mr_ops = real_mr_ops = *(*domain)->mr;
  ops.endpoint = open_endpoint<IsDirect>;
  mr_ops.reg = register_memory<IsVerbs>;
  (*domain)->ops = &ops;
  (*domain)->mr = &mr_ops;
  return 0;
}

template <bool IsVerbs, bool IsDirect>
void disguise(fid_fabric& fabric) {
  static fi_ops_fabric ops = real_fabric_ops = *fabric.ops;
  ops.domain = open_domain<IsVerbs, IsDirect>;
  fabric.ops = &ops;
}

}  // namespace

#pragma GCC visibility push(default)

fi_info* fi_dupinfo(const fi_info* info) { return real(fi_dupinfo, "fi_dupinfo")(info); }
void fi_freeinfo(fi_info* info) { real(fi_freeinfo, "fi_freeinfo")(info); }
const char* fi_strerror(int errnum) { return real(fi_strerror, "fi_strerror")(errnum); }

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags,
               const fi_info* hints, fi_info** info) {
  caches_registrations();
  auto* getinfo = real(fi_getinfo, "fi_getinfo");
  if (hints == nullptr || !is_mocked(hints->fabric_attr->prov_name)) {
    return getinfo(version, node, service, flags, hints, info);
  }
  const Carrier wanted(hints);
  set_text(wanted.info->fabric_attr->name, nullptr);
  if (const int result = getinfo(version, "127.0.0.1", nullptr, FI_SOURCE, wanted.info, info)) {
    return result;
  }
  const char* fabric = hints->fabric_attr->name;
  for (fi_info* each = *info; each != nullptr; each = each->next) {
    set_text(each->fabric_attr->prov_name, hints->fabric_attr->prov_name);
    if (std::string_view(hints->fabric_attr->prov_name) != "efa") continue;
    set_text(each->fabric_attr->name, fabric != nullptr ? fabric : "efa-direct");
  }
  return 0;
}

int fi_fabric(fi_fabric_attr* attr, fid_fabric** fabric, void* context) {
  auto* open = real(fi_fabric, "fi_fabric");
  if (!is_mocked(attr->prov_name)) return open(attr, fabric, context);
  std::string provider = kCarrier;
  fi_fabric_attr carrier = *attr;
  carrier.prov_name = provider.data();
  if (const int result = open(&carrier, fabric, context)) return result;
  if (std::string_view(attr->prov_name) != "efa") {
    disguise<true, false>(**fabric);
  } else if (std::string_view(attr->name) == "efa") {
    disguise<false, false>(**fabric);
  } else {
    disguise<false, true>(**fabric);
  }
  return 0;
}

#pragma GCC visibility pop
