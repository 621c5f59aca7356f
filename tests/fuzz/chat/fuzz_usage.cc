// Reads the input as a graft.json. What it accepts must be written and read again unchanged.
#include <cstdint>
#include <cstdlib>

#include "chat/usage/portable_templates.h"
#include "graft/error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (!input.ends_with(graft::without_defaults(input))) std::abort();
  std::string text;
  try {
    text = graft::UsageRecord::parse(input, "input").text();
  } catch (const graft::InputError&) {
    return 0;
  }
  if (graft::UsageRecord::parse(text, "output").text() != text) std::abort();
  return 0;
}
