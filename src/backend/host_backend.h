#pragma once

#include <algorithm>

#include "backend/backend.h"

namespace graft {

/// The memory side of a backend whose operations run in this process's own address space.
class HostBackend : public Backend {
 public:
  explicit HostBackend(DType compute_type) : compute_type_(compute_type) {
    set_caps(compute_type == DType::F32 ? kCpuCaps : kCpuBf16Caps);
  }

  DType compute_type() const final { return compute_type_; }
  Index free_memory() const final;
  Buffer allocate(Index bytes) final { return allocate_host(bytes); }

  Buffer upload(std::span<const std::byte> bytes) final {
    return {Buffer(), const_cast<std::byte*>(bytes.data())};
  }

  Buffer view(const Matrix& matrix) final { return {Buffer(), matrix.data}; }

  void upload(std::span<const float> from, const Matrix& to) final {
    std::copy(from.begin(), from.end(), to.floats());
  }

  void download(const Matrix& from, std::span<float> to) final {
    std::copy_n(from.floats(), to.size(), to.begin());
  }

 private:
  DType compute_type_;
};

}  // namespace graft
