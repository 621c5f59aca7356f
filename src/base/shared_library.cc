#include "base/shared_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace graft {

SharedLibrary::SharedLibrary(std::string name, std::span<const Path> folders, std::string advice)
    : name_(std::move(name)),
      advice_(std::move(advice)),
      handle_(::dlopen(name_.c_str(), RTLD_NOW)) {
  if (handle_ != nullptr) return;
  const std::string cause = ::dlerror();
  for (const Path& folder : folders) {
    handle_ = ::dlopen((folder / name_).c_str(), RTLD_NOW);
    if (handle_ != nullptr) return;
  }
  fail_input("{} ({})", advice_, cause);
}

void* SharedLibrary::find(const char* symbol) const {
  void* address = ::dlsym(handle_, symbol);
  if (address == nullptr) fail_input("{} ({} is too old: it lacks {})", advice_, name_, symbol);
  return address;
}

}  // namespace graft
