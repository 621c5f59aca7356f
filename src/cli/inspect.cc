#include <map>
#include <set>

#include "adapters/adapter.h"
#include "adapters/gguf_adapter.h"
#include "adapters/peft_folder.h"
#include "base/json.h"
#include "base/units.h"
#include "cli/command.h"
#include "formats/hub.h"
#include "platform/error.h"
#include "tokenizer/text_assets.h"

namespace graft::cli {
namespace {

/// One value where all agree, else the list of them.
template <class Value>
Json one_or_list(const std::set<Value>& values) {
  return values.size() == 1 ? Json(*values.begin()) : Json(values);
}

/// What the blocks have, each size with all the values that it takes.
class BlockFacts {
 public:
  explicit BlockFacts(const ModelSpec& spec) {
    for (const BlockSpec& block : spec.blocks) {
      std::visit([this](const auto& mixer) { this->add(mixer); }, block.mixer);
      std::visit([this](const auto& layer) { this->add(layer); }, block.feed_forward);
    }
  }

  void write(Json& facts) const {
    facts["mixers"] = mixers_;
    for (const char* key :
         {"feed_forward_size", "heads", "key_heads", "head_size", "sliding_window"}) {
      facts[key] = sizes_.contains(key) ? one_or_list(sizes_.at(key)) : Json();
    }
    facts["sliding_layers"] = sliding_layers_;
    for (const auto& [key, values] : sizes_) facts[key] = one_or_list(values);
    if (expert_layers_ > 0) facts["expert_layers"] = expert_layers_;
  }

 private:
  void note(const char* key, Index size) {
    if (size > 0) sizes_[key].insert(size);
  }

  void note_heads(Index heads, Index num_kv_heads, Index size) {
    note("heads", heads);
    note("key_heads", num_kv_heads);
    note("head_size", size);
  }

  void add(const AttentionSpec& spec) {
    ++mixers_["attention"];
    note_heads(spec.heads, spec.num_kv_heads, spec.head_size);
    note("sliding_window", spec.window);
    note("attention_chunk", spec.chunk);
    sliding_layers_ += spec.window > 0 ? 1 : 0;
  }

  void add(const MlaSpec& spec) {
    ++mixers_["latent_attention"];
    note_heads(spec.heads, spec.heads, spec.qk_nope_head_dim + spec.qk_rope_head_dim);
    note("latent_size", spec.kv_lora_rank);
  }

  void add(const GatedDeltaNetSpec& spec) {
    ++mixers_["delta_rule"];
    note("delta_key_heads", spec.num_k_heads);
    note("delta_value_heads", spec.value_heads);
  }

  void add(const DenseFeedForwardSpec& spec) { note("feed_forward_size", spec.width); }

  void add(const ExpertsSpec& spec) {
    ++expert_layers_;
    note("experts", spec.routing.experts);
    note("experts_per_token", spec.routing.chosen);
    note("expert_size", spec.width);
    note("shared_expert_size", spec.shared_width);
    if (spec.dense) add(*spec.dense);
  }

  std::map<std::string, Index> mixers_;
  std::map<std::string, std::set<Index>> sizes_;
  Index sliding_layers_ = 0;
  Index expert_layers_ = 0;
};

/// All but those of the experts that a token does not take.
Index active_parameters(const ModelWeights& model) {
  Index count = model.parameter_count();
  for (const ModuleSpec& module : model.modules()) {
    if (module.kind != ModuleKind::Experts) continue;
    const auto& layer = std::get<ExpertsSpec>(model.spec().blocks[module.block].feed_forward);
    const Index each = (module.in + (module.has_bias ? 1 : 0)) * module.out;
    count -= (module.experts - layer.routing.chosen) * each;
  }
  return count;
}

std::string_view target_name(const ModuleSpec& module) {
  if (module.kind == ModuleKind::Experts) return "experts";
  return module.role == Role::Router ? "router" : last_part(module.name);
}

Json describe_model(const Path& folder, Reporter& reporter) {
  const ModelWeights model = ModelWeights::open(folder, reporter);
  Json facts = {{"kind", "model"}, {"path", folder.string()}, {"family", model.family()}};
  facts["wrapper"] = model.wrapper().empty() ? Json() : Json(model.wrapper());
  facts["parameters"] = model.parameter_count();
  if (has_experts(model.spec())) facts["active_parameters"] = active_parameters(model);
  facts["format"] = model.gguf() != nullptr ? "gguf" : "safetensors";
  facts["dtype"] = dtype_name(model.main_type());
  for (const auto& [type, count] : model.type_counts()) facts["dtypes"][dtype_name(type)] = count;
  facts["weight_bytes"] = model.weight_bytes();
  facts["layers"] = model.spec().blocks.size();
  facts["hidden_size"] = model.spec().hidden;
  BlockFacts(model.spec()).write(facts);
  facts["vocabulary"] = model.spec().vocabulary;
  facts["max_positions"] = model.spec().max_positions;
  facts["tied_head"] = model.spec().tied_head;
  std::set<std::string> targets;
  for (const ModuleSpec& module : model.modules()) {
    // An indexer gets no gradient.
    if (module.is_matrix() && module.role != Role::IndexProjection) {
      targets.emplace(target_name(module));
    }
  }
  facts["targets"] = targets;
  facts["tokenizer"] = has_tokenizer(folder);
  facts["chat_template"] = !load_templates(folder).empty();
  facts["unread"] = model.unread();
  return facts;
}

Json describe_adapter(const Path& folder, Reporter& reporter) {
  const PeftFolder peft = PeftFolder::open(folder, reporter);
  std::set<std::string> unread(peft.unread.begin(), peft.unread.end());
  std::set<std::string> targets;
  std::set<std::string> saved;
  std::set<std::string> types;
  std::set<Index> ranks;
  std::set<double> alphas;
  Index pairs = 0;
  Index parameters = 0;
  for (const auto& entry : peft.modules) {
    const PeftModule& module = entry.second;
    for (const auto* slot :
         {&module.a, &module.b, &module.weight, &module.bias, &module.token_rows}) {
      if (!*slot) continue;
      parameters += element_count((*slot)->tensor.shape);
      types.emplace(dtype_name((*slot)->tensor.type));
    }
    if (module.weight || module.bias || module.token_rows) saved.insert(module.name);
    if (!module.a) continue;
    const std::optional<PeftFolder::Settings> settings = peft.settings(module);
    if (!settings) {
      unread.insert({module.a->name, module.b->name});
      continue;
    }
    ++pairs;
    targets.insert(settings->target);
    ranks.insert(settings->rank);
    alphas.insert(settings->alpha);
  }
  return {{"kind", "adapter"},
          {"path", folder.string()},
          {"base_model", peft.config.base_model.empty() ? Json() : Json(peft.config.base_model)},
          {"parameters", parameters},
          {"dtype", one_or_list(types)},
          {"rank", one_or_list(ranks)},
          {"alpha", one_or_list(alphas)},
          {"rslora", peft.config.rslora},
          {"dropout", peft.config.dropout},
          {"targets", targets},
          {"adapted_modules", pairs},
          {"saved_modules", saved},
          {"chat_template", !load_templates(folder).empty()},
          {"unread", unread}};
}

Json describe_gguf_adapter(const Path& path) {
  const GgufAdapter adapter = GgufAdapter::open(path);
  std::set<std::string> targets;
  std::set<std::string> types;
  std::set<Index> ranks;
  std::set<double> alphas;
  Index parameters = 0;
  for (const auto& [module, pair] : adapter.pairs) {
    targets.emplace(last_part(module));
    ranks.insert(pair.rank());
    alphas.insert(adapter.alpha(pair));
    for (const StoredTensor* factor : {&pair.a, &pair.b}) {
      parameters += element_count(factor->shape);
      types.emplace(dtype_name(factor->type));
    }
  }
  return {{"kind", "adapter"},
          {"path", path.string()},
          {"format", "gguf"},
          {"architecture", adapter.file.text("general.architecture")},
          {"parameters", parameters},
          {"dtype", one_or_list(types)},
          {"rank", one_or_list(ranks)},
          {"alpha", one_or_list(alphas)},
          {"targets", targets},
          {"adapted_modules", adapter.pairs.size()},
          {"chat_template", !load_templates(path).empty()},
          {"unread", adapter.unread}};
}

Json describe(const std::string& name, Reporter& reporter) {
  const Path path = locate_model(name, ModelFiles::All, reporter);
  if (is_adapter_folder(path)) return describe_adapter(path, reporter);
  return is_gguf_adapter(path) ? describe_gguf_adapter(path) : describe_model(path, reporter);
}

std::string as_words(const Json& value, std::string_view separator) {
  if (value.empty()) return "none";
  if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
  if (value.is_string()) return value.get<std::string>();
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  if (!value.is_structured()) return dump_json(value);
  std::string text;
  for (const auto& item : value.items()) {
    if (!text.empty()) text += separator;
    if (value.is_object()) text += item.key() + " ";
    text += as_words(item.value(), separator);
  }
  return text;
}

std::string as_table(const Json& facts) {
  constexpr std::size_t kLabelWidth = 19;
  const std::string next_line = "\n" + std::string(kLabelWidth, ' ');
  std::string table;
  for (const auto& [key, value] : facts.get_ref<const Json::object_t&>()) {
    std::string words =
        as_words(value, key == "unread" || key == "saved_modules" ? next_line : ", ");
    if (key == "weight_bytes") words += fmt::format(" ({})", format_bytes(value.get<Index>()));
    table += fmt::format("{:{}}{}\n", key, kLabelWidth, words);
  }
  return table;
}

}  // namespace

void run_inspect(Flags& flags, Console& console) {
  std::string path;
  bool json = false;
  flags.add("PATH", path, "A model's folder, GGUF file or hub name, or an adapter").required();
  flags.add("--json", json, "Print one JSON object");
  flags.parse();

  const Json facts = describe(path, console);
  if (json) {
    console.print(dump_json(facts) + "\n");
  } else {
    console.print_text(as_table(facts));
  }
}

}  // namespace graft::cli
