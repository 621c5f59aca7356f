#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "formats/safetensors.h"
#include "platform/error.h"

namespace graft {
namespace {

void read_everything(std::span<const std::byte> bytes) {
  try {
    const Safetensors file = Safetensors::parse(bytes, "input");
    for (const std::string& name : file.names()) {
      const StoredTensor tensor = file.get(name);
      ensure(storage_bytes(tensor.type, std::ssize(tensor.to_f32())) == std::ssize(tensor.bytes),
             "a tensor's bytes to fit its shape");
    }
  } catch (const InputError&) {
  }
}

}  // namespace
}  // namespace graft

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::span bytes = std::as_bytes(std::span(data, size));
  graft::read_everything(bytes);

  // Most mutations break the leading length, so the input is also read as a header, a line break
  // and the data, with the length put right.
  std::uint64_t length = 0;
  while (length < size && data[length] != '\n') ++length;
  std::vector<std::byte> file(sizeof length);
  std::memcpy(file.data(), &length, sizeof length);
  file.insert(file.end(), bytes.begin(), bytes.end());
  if (length < size) file.erase(file.begin() + static_cast<std::ptrdiff_t>(sizeof length + length));
  graft::read_everything(std::vector(file));
  return 0;
}
