#include "adapters/targets.h"

#include "adapters/peft_config.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::string_view kExperts = "experts";
constexpr std::string_view kRouter = "router";

using Eligible = bool (*)(const ModuleSpec&);

bool can_serve(const ModuleSpec& module) { return module.is_matrix(); }

// An indexer only picks keys, so the loss gives it no gradient.
bool can_train(const ModuleSpec& module) {
  return can_serve(module) && module.role != Role::IndexProjection;
}

bool is_target(const ModuleSpec& module, std::string_view target) {
  if (target == kAllLinear) {
    return module.kind == ModuleKind::Linear && module.role != Role::Head &&
           module.role != Role::Router;
  }
  if (target == kExperts) return module.kind == ModuleKind::Experts;
  if (target == kRouter) return module.role == Role::Router;
  // Experts' layers are named like dense ones, but take far more memory.
  if (module.kind == ModuleKind::Experts && target == last_part(module.name)) return false;
  return has_ending(module.name, target);
}

[[noreturn]] void refuse_target(std::span<const ModuleSpec> modules, std::string_view target,
                                Eligible is_eligible) {
  std::set<std::string_view> seen;
  std::string choices(kAllLinear);
  const auto offer = [&](std::string_view name) {
    if (seen.insert(name).second) choices += fmt::format(", {}", name);
  };
  for (const ModuleSpec& module : modules) {
    if (module.role == Role::IndexProjection && has_ending(module.name, target)) {
      fail_input("the target '{}' only picks keys and gets no gradient; leave it out", target);
    }
    if (module.kind == ModuleKind::Experts) {
      offer(kExperts);
      offer(last_two_parts(module.name));
    } else if (is_eligible(module)) {
      offer(module.role == Role::Router ? kRouter : last_part(module.name));
    }
  }
  fail_input(
      "the target '{:.200}' names no linear layer or embedding of this model; choose from {}",
      target, choices);
}

std::set<ModuleId> find_among(std::span<const ModuleSpec> modules,
                              std::span<const std::string> targets, Eligible is_eligible) {
  if (targets.empty()) refuse_target(modules, "", is_eligible);
  std::set<ModuleId> chosen;
  for (const std::string& target : targets) {
    bool found = false;
    for (ModuleId id = 0; id < modules.size(); ++id) {
      if (!is_eligible(modules[id]) || !is_target(modules[id], target)) continue;
      chosen.insert(id);
      found = true;
    }
    if (!found) refuse_target(modules, target, is_eligible);
  }
  return chosen;
}

}  // namespace

std::set<ModuleId> find_targets(std::span<const ModuleSpec> modules,
                                std::span<const std::string> targets) {
  return find_among(modules, targets, can_train);
}

std::set<ModuleId> find_slot_targets(std::span<const ModuleSpec> modules,
                                     std::span<const std::string> targets) {
  return find_among(modules, targets, can_serve);
}

}  // namespace graft
