#pragma once

#include <map>
#include <mutex>

#include "adapters/peft_folder.h"
#include "fabric/manifest.h"
#include "fabric/transport.h"
#include "tensor/buffer.h"

namespace graft::fabric {

/// An adapter in one run of memory, as it travels.
struct AdapterImage {
  Manifest manifest;
  Buffer memory;

  /// A copy of these tensors, each in its `file_type`. Throws InputError for an adapter that no
  /// server could read.
  static AdapterImage pack(
      AdapterTexts texts, std::span<const OutputTensor> tensors, const std::string& source,
      FunctionRef<Buffer(Index)> allocate = [](Index bytes) { return allocate_host(bytes); });

  /// What the folder that it came from gives. Throws InputError, beginning with `source`.
  PeftFolder open(const std::string& source, Reporter& reporter) const;
};

/// An image that others may read, and that nothing can write to any more.
class SharedImage {
 public:
  explicit SharedImage(AdapterImage image);
  ~SharedImage();

  Index bytes() const { return bytes_; }
  /// As JSON.
  const std::string& manifest() const { return manifest_; }

  /// Registers it on first use, for the rest of its life.
  RemoteMemory in(Domain& domain) const;

 private:
  Index bytes_;
  std::string manifest_;
  Buffer memory_;
  mutable std::mutex mutex_;
  mutable std::map<Domain*, std::unique_ptr<Registration>> registrations_;
};

}  // namespace graft::fabric
