#include "families/saved_layout.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace graft {
namespace {

constexpr std::string_view kUsualModule = ".mlp.";
constexpr std::string_view kNumberedModule = ".block_sparse_moe.";

std::string replaced(std::string name, std::string_view from, std::string_view to) {
  const std::size_t place = name.find(from);
  if (place != std::string::npos) name.replace(place, from.size(), to);
  return name;
}

}  // namespace

bool interleaves_gates(const ModelSpec& spec, const ModuleSpec& module) {
  return std::get<ExpertsSpec>(spec.blocks.at(module.block).feed_forward).gate.interleaved;
}

bool predicts_further_tokens(std::string_view name, const Architecture& architecture) {
  name = bare_name(name);
  if (name.starts_with("mtp.")) return true;
  // Or they follow the last block, as many as the config says.
  if (!name.starts_with("layers.") && !name.starts_with("blk.")) return false;
  name.remove_prefix(name.find('.') + 1);
  int block = 0;
  std::from_chars(name.data(), name.data() + name.size(), block);
  const Index beyond = block - std::ssize(architecture.spec.blocks);
  constexpr std::array kCounts = {"num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"};
  return beyond >= 0 && std::ranges::any_of(kCounts, [&](const char* key) {
           return beyond < architecture.text_config.integer(key, 0);
         });
}

ExpertLayout saved_expert_layout(std::string_view family) {
  if (family == "mixtral" || family == "minimax_m2") return ExpertLayout::Numbered;
  for (const std::string_view separate : {"deepseek_", "glm4_moe", "qwen"}) {
    if (family.starts_with(separate)) return ExpertLayout::Separate;
  }
  return ExpertLayout::Fused;
}

std::span<const std::string_view> expert_part_names(const ModuleSpec& module, ExpertLayout layout) {
  using Names = std::array<std::string_view, 3>;
  static constexpr Names kSeparate = {"gate_proj", "up_proj", "down_proj"};
  static constexpr Names kNumbered = {"w1", "w3", "w2"};
  const std::span<const std::string_view> names =
      layout == ExpertLayout::Numbered ? kNumbered : kSeparate;
  return module.role == Role::ExpertGateUp ? names.first(2) : names.last(1);
}

std::string expert_tensor_name(const ModuleSpec& module, Index expert, std::string_view part) {
  const std::string_view experts = std::string_view(module.name).substr(0, module.name.rfind('.'));
  return fmt::format("{}.{}.{}.weight", experts, expert, part);
}

std::string saved_name(std::string name, ExpertLayout layout) {
  if (layout != ExpertLayout::Numbered) return name;
  return replaced(std::move(name), kUsualModule, kNumberedModule);
}

std::string tensor_key(std::string_view name) {
  return replaced(std::string(bare_name(name)), kNumberedModule, kUsualModule);
}

}  // namespace graft
