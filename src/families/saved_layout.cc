#include "families/saved_layout.h"

#include "platform/arithmetic.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace graft {
namespace {

constexpr std::string_view kUsualModule = ".mlp.";
constexpr std::string_view kNumberedModule = ".block_sparse_moe.";

using PartNames = std::array<std::string_view, 3>;
constexpr PartNames kSeparate = {"gate_proj", "up_proj", "down_proj"};
constexpr PartNames kNumbered = {"w1", "w3", "w2"};

std::string replaced(std::string name, std::string_view from, std::string_view to) {
  const std::size_t place = name.find(from);
  if (place != std::string::npos) name.replace(place, from.size(), to);
  return name;
}

std::string with_other_part(std::string name, const PartNames& from, const PartNames& to) {
  const std::size_t last = name.rfind('.') + 1;
  const auto* part = std::ranges::find(from, name.substr(last));
  return part == from.end() ? name : name.replace(last, part->size(), to[part - from.begin()]);
}

}  // namespace

bool interleaves_gates(const ModelSpec& spec, const ModuleSpec& module) {
  return std::get<ExpertsSpec>(spec.blocks.at(module.block).feed_forward).gate.interleaved;
}

bool declares_transposed_experts(const Architecture& architecture) {
  return architecture.family == "gpt_oss";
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

bool is_spare_tensor(std::string_view name, const Architecture& architecture) {
  const std::vector<BlockSpec>& blocks = architecture.spec.blocks;
  if (predicts_further_tokens(name, architecture)) return true;
  name = bare_name(name);
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    const auto* attention = std::get_if<AttentionSpec>(&blocks[block].mixer);
    if (attention == nullptr || !attention->reuses_keys) continue;
    for (const char part : {'k', 'v'}) {
      if (name.starts_with(fmt::format("layers.{}.self_attn.{}_", block, part)) ||
          name.starts_with(fmt::format("blk.{}.attn_{}", block, part))) {
        return true;
      }
    }
  }
  return false;
}

ExpertLayout saved_expert_layout(std::string_view family) {
  if (family == "mixtral" || family == "minimax_m2") return ExpertLayout::Numbered;
  for (const std::string_view separate : {"deepseek_", "glm4_moe", "qwen"}) {
    if (family.starts_with(separate)) return ExpertLayout::Separate;
  }
  return ExpertLayout::Fused;
}

std::span<const std::string_view> expert_part_names(const ModuleSpec& module, ExpertLayout layout) {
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

std::string separate_name(std::string name) {
  if (name.find(kNumberedModule) == std::string::npos) return name;
  return with_other_part(replaced(name, kNumberedModule, kUsualModule), kNumbered, kSeparate);
}

std::string numbered_name(std::string name) {
  if (name.find(kUsualModule) == std::string::npos) return name;
  return with_other_part(replaced(name, kUsualModule, kNumberedModule), kSeparate, kNumbered);
}

std::string ngram_shard_name(const ModuleSpec& table, Index shard) {
  return fmt::format("{}.shard_{}.weight", table.name, shard);
}

Index ngram_shard_rows(const ModuleSpec& table, const Architecture& architecture) {
  constexpr Index kMaxShards = 65536;
  return ceil_div(table.in, architecture.text_config.size("split_ngram_parts", 512, kMaxShards));
}

std::string tensor_key(std::string_view name) {
  return replaced(std::string(bare_name(name)), kNumberedModule, kUsualModule);
}

}  // namespace graft
