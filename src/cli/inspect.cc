#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/units.h"
#include "cli/command.h"
#include "formats/hub.h"
#include "lora/adapter.h"
#include "lora/gguf_adapter.h"
#include "lora/peft_folder.h"
#include "text/text_assets.h"

namespace graft::cli {
namespace {

/// One value where all agree, else the list of them.
template <class Value>
Json one_or_list(const std::set<Value>& values) {
  return values.size() == 1 ? Json(*values.begin()) : Json(values);
}

void describe_blocks(const ModelSpec& spec, Json& facts) {
  std::set<Index> heads;
  std::set<Index> key_heads;
  std::set<Index> head_sizes;
  std::set<Index> windows;
  std::set<Index> widths;
  Index sliding = 0;
  for (const BlockSpec& block : spec.blocks) {
    const auto& attention = std::get<AttentionSpec>(block.mixer);
    heads.insert(attention.heads);
    key_heads.insert(attention.key_heads);
    head_sizes.insert(attention.head_size);
    widths.insert(std::get<DenseFeedForwardSpec>(block.feed_forward).width);
    if (attention.window != 0) {
      windows.insert(attention.window);
      ++sliding;
    }
  }
  facts["layers"] = spec.blocks.size();
  facts["hidden_size"] = spec.hidden;
  facts["feed_forward_size"] = one_or_list(widths);
  facts["heads"] = one_or_list(heads);
  facts["key_heads"] = one_or_list(key_heads);
  facts["head_size"] = one_or_list(head_sizes);
  facts["sliding_window"] = windows.empty() ? Json() : one_or_list(windows);
  facts["sliding_layers"] = sliding;
}

Json describe_model(const Path& folder, Reporter& reporter) {
  const Checkpoint model = Checkpoint::open(folder, reporter);
  Json facts = {{"kind", "model"}, {"path", folder.string()}, {"family", model.family()}};
  facts["wrapper"] = model.wrapper().empty() ? Json() : Json(model.wrapper());
  facts["parameters"] = model.parameter_count();
  facts["format"] = model.gguf() != nullptr ? "gguf" : "safetensors";
  facts["dtype"] = dtype_name(model.main_type());
  for (const auto& [type, count] : model.type_counts()) facts["dtypes"][dtype_name(type)] = count;
  facts["weight_bytes"] = model.weight_bytes();
  describe_blocks(model.spec(), facts);
  facts["vocabulary"] = model.spec().vocabulary;
  facts["max_positions"] = model.spec().max_positions;
  facts["tied_head"] = model.spec().tied_head;
  std::set<std::string> targets;
  for (const ModuleSpec& module : model.modules()) {
    if (module.is_matrix()) targets.emplace(last_part(module.name));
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
    const PeftConfig::Names names(&module.name, 1);
    for (const auto* slot : {&module.a, &module.b, &module.weight, &module.bias}) {
      if (!*slot) continue;
      parameters += element_count((*slot)->tensor.shape);
      types.emplace(dtype_name((*slot)->tensor.type));
    }
    if (module.weight || module.bias) saved.insert(module.name);
    if (!module.a) continue;
    // PEFT lists an embedding's tied head by the embedding's name alone.
    if (!peft.config.targets(names, true) && !peft.config.keeps_tie) {
      unread.insert({module.a->name, module.b->name});
      continue;
    }
    ++pairs;
    targets.emplace(last_part(module.name));
    ranks.insert(module.a->tensor.shape[0]);
    alphas.insert(peft.config.alpha(names));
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
