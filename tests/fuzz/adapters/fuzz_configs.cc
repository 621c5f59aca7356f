// Reads the input both as a model's config.json and as an adapter's adapter_config.json.
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdlib>

#include "adapters/peft_config.h"
#include "families/architecture.h"
#include "graft/error.h"

namespace graft {
namespace {

void insist(bool holds) {
  if (!holds) std::abort();
}

void check(const AttentionSpec& spec) { insist(std::isfinite(spec.scale) && spec.scale > 0); }

void check(const MlaSpec& spec) {
  insist(std::isfinite(spec.scale) && spec.scale > 0 && spec.qk_rope_head_dim % 2 == 0);
}

void check(const GatedDeltaNetSpec& spec) { insist(spec.value_heads % spec.num_k_heads == 0); }

void check(const RoutingRule& rule) {
  insist(rule.experts % rule.groups == 0 && rule.chosen_groups <= rule.groups);
  insist(rule.chosen >= 1 && rule.chosen <= rule.experts / rule.groups * rule.chosen_groups);
  insist(std::isfinite(rule.scale) && rule.scale > 0);
}

void as_model(const Config& config) {
  const Architecture architecture = read_architecture(config);
  for (const ModuleSpec& module : architecture.modules) {
    if (module.in < 1 || module.out < 1) std::abort();
  }
  for (const BlockSpec& block : architecture.spec.blocks) {
    std::visit([](const auto& mixer) { check(mixer); }, block.mixer);
    if (const auto* experts = std::get_if<ExpertsSpec>(&block.feed_forward))
      check(experts->routing);
  }
}

void as_adapter(const Config& config) {
  Reporter silent;
  const PeftConfig peft(config, silent);
  const std::array<std::string, 2> names = {"model.layers.12.self_attn.q_proj", "h.0.mlp.c_fc"};
  if (peft.targets(names, true) && peft.saves(names)) std::abort();
  if (peft.rank(names) < 1 || !std::isfinite(peft.alpha(names))) std::abort();
}

}  // namespace
}  // namespace graft

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  for (const auto read : {graft::as_model, graft::as_adapter}) {
    try {
      read(graft::Config::parse({reinterpret_cast<const char*>(data), size}, "input"));
    } catch (const graft::InputError&) {
      // A refusal is a right answer.
    }
  }
  return 0;
}
