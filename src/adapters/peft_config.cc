#include "adapters/peft_config.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "adapters/adapter.h"
#include "base/json.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::array kUnimplementedKeys = {"alora_invocation_tokens",
                                           "arrow_config",
                                           "kasa_config",
                                           "layer_replication",
                                           "lora_bias",
                                           "megatron_config",
                                           "monteclora_config",
                                           "use_bdlora",
                                           "use_dora",
                                           "use_qalora",
                                           "velora_config"};

// Those that are read here, and those that have no bearing on a saved adapter's result.
constexpr std::array kKnownKeys = {"alpha_pattern",
                                   "astra_config",
                                   "auto_mapping",
                                   "base_model_name_or_path",
                                   "bias",
                                   "corda_config",
                                   "ensure_weight_tying",
                                   "eva_config",
                                   "exclude_modules",
                                   "fan_in_fan_out",
                                   "inference_mode",
                                   "init_lora_weights",
                                   "layers_pattern",
                                   "layers_to_transform",
                                   "loftq_config",
                                   "lora_alpha",
                                   "lora_dropout",
                                   "lora_ga_config",
                                   "megatron_core",
                                   "modules_to_save",
                                   "peft_type",
                                   "peft_version",
                                   "qalora_group_size",
                                   "r",
                                   "rank_pattern",
                                   "revision",
                                   "runtime_config",
                                   "target_modules",
                                   "target_parameters",
                                   "task_type",
                                   "trainable_token_indices",
                                   "use_rslora"};

// The others (PiSSA, OLoRA, LoftQ and so on) also change the base weights, which are not saved.
constexpr std::array kPlainInitialisations = {"gaussian", "eva", "orthogonal", "mica", "nora"};

constexpr std::array kTasksWithOtherHeads = {"SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"};

bool is_in(const auto& list, const auto& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

void refuse_unimplemented(const Config& config, Reporter& reporter) {
  if (config.text("peft_type", "") != "LORA") {
    config.refuse("peft_type", "but Graft applies only LORA adapters");
  }
  if (is_in(kTasksWithOtherHeads, config.text("task_type", ""))) {
    config.refuse("task_type", "but Graft runs only language-model heads (CAUSAL_LM)");
  }
  if (config.is_text("init_lora_weights") &&
      !is_in(kPlainInitialisations, config.text("init_lora_weights", ""))) {
    config.refuse("init_lora_weights",
                  "which also changes the base weights; convert it to a plain LoRA adapter with "
                  "PEFT's path_initial_model_for_weight_conversion, or merge it in PEFT");
  }
  std::string unknown;
  for (const std::string& key : config.set_keys()) {
    if (is_in(kUnimplementedKeys, key)) {
      config.refuse(key, "a PEFT feature that Graft does not implement; run this adapter in PEFT");
    }
    if (is_in(kKnownKeys, key)) continue;
    // This is how PEFT names the variants that compute something else.
    if (key.starts_with("use_") || key.ends_with("_config")) {
      config.refuse(key,
                    "a feature that Graft does not know; run this adapter in PEFT, or remove the "
                    "key if it has no bearing on the result");
    }
    unknown += fmt::format(", '{}'", key);
  }
  if (!unknown.empty()) {
    reporter.warning(fmt::format("{}: ignoring settings that Graft does not know: {:.400}",
                                 config.source(), unknown.substr(2)));
  }
}

std::vector<std::string> limited(std::vector<std::string> list, const Config& config,
                                 std::string_view key) {
  if (list.size() > PeftConfig::kMaxListed) {
    config.refuse(key, fmt::format("beyond the limit of {} entries", PeftConfig::kMaxListed));
  }
  return list;
}

std::vector<std::string> read_list(const Config& config, std::string_view key) {
  return limited(config.texts(key), config, key);
}

NamePattern make_pattern(std::string_view pattern, const Config& config, std::string_view key) {
  return {pattern, fmt::format("{}: '{}'", config.source(), key)};
}

std::vector<Index> read_tokens(const Config& config, std::string_view key) {
  std::vector<Index> tokens = config.integers(key);
  std::vector<Index> sorted = tokens;
  std::ranges::sort(sorted);
  if (!sorted.empty() && (sorted.front() < 0 || sorted.back() >= Config::kMaxSize ||
                          std::ranges::adjacent_find(sorted) != sorted.end())) {
    config.refuse(key, "but must list token ids, each once");
  }
  return tokens;
}

template <class Value>
auto read_exceptions(const Config& config, std::string_view key, const auto& read_value) {
  const Config section = config.section(key);
  std::vector<std::pair<NamePattern, Value>> exceptions;
  for (const std::string& name : limited(section.keys(), config, key)) {
    exceptions.emplace_back(make_pattern(fmt::format(R"((.*\.)?({}))", name), config, key),
                            read_value(section, name));
  }
  return exceptions;
}

}  // namespace

bool has_ending(std::string_view name, std::string_view ending) {
  return name.ends_with(ending) &&
         (name.size() == ending.size() || name[name.size() - ending.size() - 1] == '.');
}

PeftConfig::Selection PeftConfig::Selection::read(const Config& config, std::string_view key) {
  if (config.is_text(key)) return {.pattern = make_pattern(config.text(key, ""), config, key)};
  return {.endings = read_list(config, key)};
}

bool PeftConfig::Selection::has(std::string_view name) const {
  if (pattern) return pattern->matches(name);
  return std::ranges::any_of(endings, [&](const auto& ending) { return has_ending(name, ending); });
}

template <class Value>
Value PeftConfig::PerModule<Value>::of(Names module) const {
  for (const auto& [pattern, value] : exceptions) {
    for (const std::string& name : module) {
      if (pattern.matches(name)) return value;
    }
  }
  return usual;
}

PeftConfig::PeftConfig(const Config& config, Reporter& reporter) {
  refuse_unimplemented(config, reporter);
  base_model = config.text("base_model_name_or_path", "");
  version = config.text("peft_version", "");
  rslora = config.flag("use_rslora", false);
  dropout = config.number("lora_dropout", 0);
  if (dropout < 0 || dropout >= 1) config.refuse("lora_dropout", "but must be from 0 to below 1");
  trains_biases = config.text("bias", "none") != "none";
  keeps_tie = config.flag("ensure_weight_tying", false);

  if (config.is_text("target_parameters")) config.refuse("target_parameters", "but must be a list");
  parameters_.endings = read_list(config, "target_parameters");
  if (!config.is_set("target_modules") && parameters_.endings.empty()) {
    config.refuse("target_modules", "so nothing is adapted");
  }
  all_linear_ = config.is_text("target_modules") && config.text("target_modules", "") == kAllLinear;
  targets_ = Selection::read(config, "target_modules");
  excluded_ = Selection::read(config, "exclude_modules");
  saved_ = read_list(config, "modules_to_save");
  layers_ = config.integers("layers_to_transform");
  if (config.is_set("layers_pattern")) {
    for (const std::string& list : read_list(config, "layers_pattern")) {
      layer_lists_.push_back(
          make_pattern(fmt::format(R"((.*\.)?({}))", list), config, "layers_pattern"));
    }
  }

  constexpr const char* kTokensKey = "trainable_token_indices";
  if (config.is_set(kTokensKey) && config.json().at(kTokensKey).is_object()) {
    const Config by_module = config.section(kTokensKey);
    for (const std::string& name : limited(by_module.keys(), config, kTokensKey)) {
      tokens_by_module_.emplace_back(name, read_tokens(by_module, name));
    }
  } else {
    embedding_tokens_ = read_tokens(config, kTokensKey);
  }

  const auto read_rank = [](const Config& place, std::string_view key) {
    return place.size(key, 8, kMaxLoraRank);
  };
  const auto read_alpha = [](const Config& place, std::string_view key) {
    return place.number(key, 8);
  };
  ranks_ = {read_rank(config, "r"), read_exceptions<Index>(config, "rank_pattern", read_rank)};
  alphas_ = {read_alpha(config, "lora_alpha"),
             read_exceptions<double>(config, "alpha_pattern", read_alpha)};
}

// A module's layer is the first number in its name, if it follows a list in `layers_pattern`.
bool PeftConfig::in_chosen_layer(const std::string& name) const {
  for (std::size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', dot + 1)) {
    Index layer = 0;
    const auto [end, error] = std::from_chars(&name[dot + 1], &name[name.size()], layer);
    if (error != std::errc() || *end != '.') continue;
    const auto holds = [&](const NamePattern& list) { return list.matches(name.substr(0, dot)); };
    return is_in(layers_, layer) &&
           (layer_lists_.empty() || std::ranges::any_of(layer_lists_, holds));
  }
  return false;
}

bool PeftConfig::targets(Names module, bool in_all_linear) const {
  const auto excluded = [&](const std::string& name) { return excluded_.has(name); };
  if (saves(module) || std::ranges::any_of(module, excluded)) return false;
  if (all_linear_) return in_all_linear;
  return std::ranges::any_of(module, [&](const std::string& name) {
    // `layers_to_transform` narrows neither a regular expression nor a full name.
    return targets_.has(name) && (layers_.empty() || targets_.pattern ||
                                  is_in(targets_.endings, name) || in_chosen_layer(name));
  });
}

bool PeftConfig::targets_parameter(Names tensor) const {
  return std::ranges::any_of(tensor,
                             [&](const std::string& name) { return parameters_.has(name); });
}

bool PeftConfig::saves(Names module) const {
  for (const std::string& name : module) {
    const std::string closed = fmt::format(".{}.", name);
    for (const std::string& saved : saved_) {
      if (closed.find(fmt::format(".{}.", saved)) != std::string::npos) return true;
    }
  }
  return false;
}

std::span<const Index> PeftConfig::trained_tokens(Names module, bool is_embedding) const {
  for (const auto& [ending, tokens] : tokens_by_module_) {
    for (const std::string& name : module) {
      if (name.ends_with(ending)) return tokens;
    }
  }
  return is_embedding ? embedding_tokens_ : std::span<const Index>();
}

Index PeftConfig::rank(Names module) const { return ranks_.of(module); }

double PeftConfig::alpha(Names module) const { return alphas_.of(module); }

}  // namespace graft
