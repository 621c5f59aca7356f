#pragma once

#include <string>
#include <vector>

#include "platform/file.h"

namespace graft {

/// A library that is loaded at run time, so that the program starts without it. It stays loaded.
class SharedLibrary {
 public:
  /// Takes the first of `files` that loads. The loader looks for one that has no folder. Throws
  /// InputError, which gives the `advice`.
  SharedLibrary(const std::vector<Path>& files, std::string advice);

  static bool loads(const char* file);

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
  }

 private:
  void* find(const char* symbol) const;

  std::string name_;
  std::string advice_;
  void* handle_ = nullptr;
};

}  // namespace graft

/// Makes text of a name after the library's header has had its say: cuMemAlloc is cuMemAlloc_v2.
#define GRAFT_SYMBOL(name) GRAFT_SYMBOL_AS_WRITTEN(name)
#define GRAFT_SYMBOL_AS_WRITTEN(name) #name
/// For a list of functions: a member for each, and its binding from `library` into `functions`.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define GRAFT_DECLARE_FUNCTION(name) decltype(&::name) name = nullptr;
#define GRAFT_BIND_FUNCTION(name) library.bind(functions.name, GRAFT_SYMBOL(name));
