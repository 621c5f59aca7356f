#include <cstdint>
#include <string>
#include <string_view>

#include "base/json.h"
#include "platform/error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  graft::Json value;
  try {
    value = graft::parse_json(text, "input");
  } catch (const graft::InputError&) {
    return 0;
  }
  graft::ensure(value == graft::Json::parse(text), "the same value as the library's own builder");
  graft::ensure(value == graft::parse_json(graft::dump_json(value), "dump"), "a round trip");
  return 0;
}
