#include "backend/transfers.h"

#include <algorithm>
#include <utility>

namespace graft {

void write_bytes(Backend& backend, std::span<const std::byte> from, std::byte* to) {
  if (Transfers* transfers = backend.transfers()) {
    transfers->wait(transfers->start_upload(from, to));
  } else {
    std::ranges::copy(from, to);
  }
}

void fill_from_host(Backend& backend, std::byte* to, Index bytes,
                    FunctionRef<void(std::byte*)> fill) {
  if (!backend.caps().has_own_memory) return fill(to);
  const Buffer host = allocate_host(bytes);
  fill(host.get());
  write_bytes(backend, {host.get(), static_cast<std::size_t>(bytes)}, to);
}

void Readback::start(const Matrix& from) {
  finish();
  Transfers* transfers = backend_.transfers();
  if (from.size() > capacity_) {
    capacity_ = std::max(from.size(), 2 * capacity_);
    const Index bytes = float_bytes(DType::F32, capacity_);
    memory_ = transfers != nullptr ? transfers->allocate_pinned(bytes) : allocate_host(bytes);
  }
  values_ = {reinterpret_cast<float*>(memory_.get()), static_cast<std::size_t>(from.size())};
  if (values_.empty()) return;
  if (transfers == nullptr) return backend_.download(from, values_);
  ticket_ = transfers->start_download(from.data, std::as_writable_bytes(values_));
}

std::span<const float> Readback::finish() {
  if (ticket_ != 0) backend_.transfers()->wait(std::exchange(ticket_, 0));
  return values_;
}

}  // namespace graft
