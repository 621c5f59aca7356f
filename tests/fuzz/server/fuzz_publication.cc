// Reads the input as the file in which a server keeps a published adapter.
#include <cstdint>
#include <cstdlib>

#include "graft/error.h"
#include "server/state/publication.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(data, size));
  try {
    const auto kept = graft::server::Publication::parse(bytes, nullptr);
    const graft::fabric::AdapterImage& image = kept.adapter->image;
    if (image.memory.get() + image.manifest.bytes != bytes.data() + size) std::abort();
  } catch (const graft::InputError&) {
    // A refusal is a right answer.
  }
  return 0;
}
