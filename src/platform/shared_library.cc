#include "platform/shared_library.h"

#include <dlfcn.h>

#include <array>
#include <csignal>

#include "platform/error.h"

namespace graft {
namespace {

// Some libraries, such as libfabric's providers, take over signals as they load.
void* open_keeping_signals(const char* name) {
  std::array<struct sigaction, 32> actions{};
  for (int signal = 1; signal < std::ssize(actions); ++signal) {
    ::sigaction(signal, nullptr, &actions[signal]);
  }
  void* handle = ::dlopen(name, RTLD_NOW);
  for (int signal = 1; signal < std::ssize(actions); ++signal) {
    ::sigaction(signal, &actions[signal], nullptr);
  }
  return handle;
}

}  // namespace

bool SharedLibrary::loads(const char* file) { return ::dlopen(file, RTLD_LAZY) != nullptr; }

SharedLibrary::SharedLibrary(const std::vector<Path>& files, std::string advice)
    : advice_(std::move(advice)) {
  std::string cause;
  for (const Path& file : files) {
    std::error_code unknown;
    if (file.has_parent_path() && !std::filesystem::exists(file, unknown)) continue;
    name_ = file.string();
    handle_ = open_keeping_signals(name_.c_str());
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
