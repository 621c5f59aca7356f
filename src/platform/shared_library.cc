#include "platform/shared_library.h"

#include <dlfcn.h>

#include "platform/error.h"

namespace graft {

SharedLibrary::SharedLibrary(const std::vector<Path>& files, std::string advice)
    : advice_(std::move(advice)) {
  std::string cause;
  for (const Path& file : files) {
    std::error_code unknown;
    if (file.has_parent_path() && !std::filesystem::exists(file, unknown)) continue;
    name_ = file.string();
    handle_ = ::dlopen(name_.c_str(), RTLD_NOW);
    if (handle_ != nullptr) return;
    if (cause.empty()) cause = ::dlerror();
  }
  fail_input("{} ({})", advice_, cause.empty() ? "there is no " + files.front().string() : cause);
}

void* SharedLibrary::find(const char* symbol) const {
  void* address = ::dlsym(handle_, symbol);
  if (address == nullptr) fail_input("{} ({} is too old: it lacks {})", advice_, name_, symbol);
  return address;
}

}  // namespace graft
