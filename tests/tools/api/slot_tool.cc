// slot_tool MODEL f32|auto MAX_RANK TARGET ADAPTER...: loads each adapter in turn into the middle
// one of three slots, and writes all three slots' bytes.

#include <fmt/core.h>

#include <cstdio>

#include "graft/error.h"
#include "graft/lora.h"

int main(int count, char** arguments) try {
  using namespace graft;
  if (count < 6) throw InputError("usage: slot_tool MODEL f32|auto MAX_RANK TARGETS ADAPTER...");
  Reporter quiet;
  const Model model = Model::open(arguments[1], quiet);
  LoraSlotOptions options{std::stoi(arguments[3]), {""}};
  for (const char letter : std::string_view(arguments[4])) {
    if (letter == ',') {
      options.targets.emplace_back();
    } else {
      options.targets.back() += letter;
    }
  }
  const bool exact = std::string_view(arguments[2]) == "f32";
  LoraSlotPool pool(model, 3, options, exact ? Precision::F32 : Precision::Auto);
  for (int i = 5; i < count; ++i) pool.load(1, Adapter::open(arguments[i], model, quiet));
  for (std::int64_t slot = 0; slot < pool.slots(); ++slot) {
    std::fwrite(pool.slot_bytes(slot).data(), 1, pool.slot_bytes(slot).size(), stdout);
  }
  // Where the first query projection's halves begin.
  for (const LoraAbKind kind : {LoraAbKind::A, LoraAbKind::B}) {
    const auto region = pool.region(1, "model.layers.0.self_attn.q_proj", kind);
    fmt::print(stderr, "{} {} ", region.data() - pool.slot_bytes(1).data(), region.size());
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
