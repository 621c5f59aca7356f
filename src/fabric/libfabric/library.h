#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <string>
#include <vector>

namespace graft::fabric {

/// libfabric's few functions that are not inline.
struct Library {
  decltype(&::fi_getinfo) getinfo;
  decltype(&::fi_freeinfo) freeinfo;
  decltype(&::fi_dupinfo) dupinfo;
  decltype(&::fi_fabric) fabric;
  decltype(&::fi_strerror) strerror;
};

/// Loads it on first use: that takes a fifth of a second, which other commands should not pay.
/// Throws InputError if it is not installed.
const Library& library();

/// Throws Error, naming `what`, if `result` is one of libfabric's errors.
void check(long result, const char* what);

struct Closer {
  void operator()(fi_info* info) const { library().freeinfo(info); }
  template <class Object>
  void operator()(Object* object) const {
    fi_close(&object->fid);
  }
};

template <class Object>
using Owned = std::unique_ptr<Object, Closer>;

/// The provider of that full name, or null. An empty `local_host` takes any interface.
Owned<fi_info> describe(const std::string& provider, const std::string& local_host);

}  // namespace graft::fabric
