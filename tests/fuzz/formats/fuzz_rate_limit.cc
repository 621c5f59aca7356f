#include <cstdint>

#include "formats/http.h"
#include "platform/error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const auto pause = graft::rate_limit_pause({reinterpret_cast<const char*>(data), size});
  graft::ensure(pause.count() >= 0, "a pause that is not negative");
  return 0;
}
