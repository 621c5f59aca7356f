#include "backend/cuda/libraries.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "backend/cuda/driver.h"

namespace graft::cuda {
namespace {

// Folders like site-packages/nvidia. The Python package always sets it, if only to nothing.
constexpr const char* kPipVariable = "GRAFT_NVIDIA_PATH";

std::vector<Path> folders_in(const char* variable) {
  const char* value = std::getenv(variable);
  std::istringstream list(value != nullptr ? value : "");
  std::vector<Path> folders;
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) folders.emplace_back(folder);
  }
  return folders;
}

/// The major versions that the driver runs and whose interface is known, the newest first.
std::vector<int> usable_majors() {
  constexpr int kNewest = std::max(13, CUDA_VERSION / 1000);
  std::vector<int> majors;
  for (int major = std::min(driver_version() / 1000, kNewest); major >= kOldestCuda; --major) {
    majors.push_back(major);
  }
  return majors;
}

/// The user's own choice comes first. Then pip's, so that installing it mends a system's library
/// that is too old.
std::vector<Path> places_of(const char* package, const std::vector<std::string>& names) {
  std::vector<Path> folders = folders_in("LD_LIBRARY_PATH");
  for (const Path& root : folders_in(kPipVariable)) {
    // From CUDA 13 on, most packages share a folder.
    for (const int major : usable_majors())
      folders.push_back(root / fmt::format("cu{}/lib", major));
    folders.push_back(root / package / "lib");
  }
  // With no folder, the loader looks.
  folders.emplace_back();
  const char* home = std::getenv("CUDA_HOME");
  for (const Path toolkit : {home != nullptr ? home : "/usr/local/cuda", GRAFT_TOOLKIT}) {
    folders.insert(folders.end(), {toolkit / "lib64", toolkit / "lib"});
  }
  std::vector<Path> files;
  for (const Path& folder : folders) {
    for (const std::string& name : names) files.push_back(folder / name);
  }
  return files;
}

std::string how_to_install(const std::string& library,
                           std::string_view with_pip = "'graft-llm[cuda]'") {
  if (std::getenv(kPipVariable) != nullptr) return fmt::format("run: pip install {}", with_pip);
  return fmt::format("install {}, and name its folder in LD_LIBRARY_PATH", library);
}

}  // namespace

int driver_version() {
  int version = 0;
  driver().cuDriverGetVersion(&version);
  return version;
}

std::string version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

SharedLibrary load_blas() {
  std::vector<std::string> names;
  for (const int major : usable_majors()) names.push_back(fmt::format("libcublasLt.so.{}", major));
  const std::string library = fmt::format("cuBLAS {}", fmt::join(usable_majors(), " or "));
  return {places_of("cublas", names), "a GPU needs cuBLAS; " + how_to_install(library)};
}

SharedLibrary load_nccl() {
  return {places_of("nccl", {"libnccl.so.2"}),
          "several GPUs need NCCL; " + how_to_install("NCCL 2.13 or later")};
}

std::string how_to_update_blas(int major) {
  return how_to_install(fmt::format("the latest cuBLAS {}", major),
                        major == 12 ? "--upgrade nvidia-cublas-cu12" : "--upgrade nvidia-cublas");
}

}  // namespace graft::cuda
