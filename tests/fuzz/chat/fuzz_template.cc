// The input is a chat template, which is rendered with one conversation.

#include <cstdint>
#include <ctime>
#include <string>
#include <string_view>

#include "base/json.h"
#include "base/utf8.h"
#include "jinja/interpreter.h"
#include "jinja/parser.h"
#include "platform/error.h"

namespace graft {
namespace {

// Small, so that inputs reach each limit often and quickly.
constexpr jinja::Limits kLimits{.steps = 50'000, .text_bytes = 1 << 16, .memory_bytes = 1 << 22};

const Json& variables() {
  static const Json kVariables = parse_json(R"({
    "messages": [
      {"role": "system", "content": " Be brief.\r\n"},
      {"role": "user", "content": "ΟΔΟΣ ßa <é> 中😀"},
      {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f",
          "arguments": {"x": -2.5e20, "n": 18446744073709551615, "on": true}}}]},
      {"role": "tool", "content": [1, "", []]}],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
    "add_generation_prompt": true, "bos_token": "<s>", "eos_token": "</s>"})",
                                            "variables");
  return kVariables;
}

void render(std::string_view source) {
  const std::tm now{.tm_mday = 1};
  try {
    const std::string text = jinja::render(*jinja::parse(source), variables(), now, kLimits);
    ensure(utf8::is_valid(text), "a rendering in UTF-8");
    ensure(text.size() <= kLimits.text_bytes, "a rendering within the limit");
  } catch (const InputError&) {
  }
}

}  // namespace
}  // namespace graft

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  graft::render({reinterpret_cast<const char*>(data), size});
  return 0;
}
