#include "weights/write_model.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "base/json.h"
#include "base/paths.h"
#include "formats/sampling_defaults.h"
#include "platform/error.h"
#include "weights/tensor_finder.h"

namespace graft {
namespace {

ViewTensor typed(std::string name, const LazyTensor& values, const ModelWeights& like,
                 std::optional<DType> type, std::optional<ModuleId> module = {}) {
  if (!type) type = like.gguf() || is_quantized(values.type) ? like.float_type() : values.type;
  return {std::move(name), values, *type, module};
}

// A vision model keeps one style of names throughout: the one that it came in.
class SavedNames {
 public:
  explicit SavedNames(const ModelWeights& like) : layout_(saved_expert_layout(like.family())) {
    if (like.wrapper().empty()) return;
    for (const std::string& name : like.files().names()) {
      stored_.emplace(tensor_key(name), name);
      const std::string_view bare = bare_name(name);
      if (bare.starts_with("layers.")) container_ = name.substr(0, name.size() - bare.size());
    }
  }

  std::string operator()(const std::string& name) const {
    const auto stored = stored_.find(tensor_key(name));
    if (stored != stored_.end()) return stored->second;
    const std::string_view bare = bare_name(name);
    const bool moves = container_ && bare.starts_with("layers.");
    return saved_name(moves ? *container_ + std::string(bare) : name, layout_);
  }

 private:
  ExpertLayout layout_;
  std::map<std::string, std::string> stored_;
  /// What the names in the blocks start with.
  std::optional<std::string> container_;
};

// Calls `add(name, values)` for each tensor that transformers saves a module's weight as.
template <class Add>
void split_as_saved(const ModelWeights& like, const ModuleSpec& module, const LazyTensor& weight,
                    const Add& add) {
  const ExpertLayout layout = saved_expert_layout(like.family());
  if (module.role == Role::NgramEmbedding) {
    const Index rows = ngram_shard_rows(module, like.architecture());
    for (Index first = 0; first < module.in; first += rows) {
      add(ngram_shard_name(module, first / rows),
          weight.row_range(first, std::min(rows, module.in - first)));
    }
  } else if (module.kind == ModuleKind::Experts && layout != ExpertLayout::Fused) {
    ensure(!module.stored_transposed, "experts that are saved one by one to be linear layers");
    const std::span<const std::string_view> parts = expert_part_names(module, layout);
    const Index rows = module.out / std::ssize(parts);
    for (Index i = 0; i < module.experts * std::ssize(parts); ++i) {
      add(expert_tensor_name(module, i / std::ssize(parts), parts[i % parts.size()]),
          weight.row_range(i * rows, rows));
    }
  } else {
    add(module.weight_name(), weight);
  }
}

LazyTensor unread_values(const RawTensor& raw, const QuantizedWeights& quantized,
                         TakeCompanion take) {
  if (raw.shape.size() != 3) {
    const std::optional<StoredTensor> decoded = quantized.read(raw, take);
    return LazyTensor::of(decoded ? *decoded : raw.as_floats());
  }
  std::vector<StoredTensor> experts = quantized.read_experts(raw, take);
  if (experts.empty()) return LazyTensor::of(raw.as_floats());
  return lazy_module({.weight = {.shape = raw.shape}, .parts = std::move(experts)}).weight;
}

// What the config describes and the text model does not use.
void add_unread(const ModelWeights& like, std::optional<DType> type,
                std::vector<ViewTensor>& tensors) {
  const QuantizedWeights quantized(like.config());
  // A weight's name sorts before those of its scales, which leave with it.
  std::set<std::string> remaining(like.unread().begin(), like.unread().end());
  while (!remaining.empty()) {
    const std::string name = remaining.extract(remaining.begin()).value();
    if (is_derived_tensor(name) || name.ends_with("activation_scale")) continue;
    if (like.wrapper().empty() && !predicts_further_tokens(name, like.architecture())) continue;
    const auto take = [&](std::string_view suffix) -> std::optional<RawTensor> {
      const std::string companion = name + std::string(suffix);
      if (remaining.erase(companion) == 0) return std::nullopt;
      return like.files().get_raw(companion);
    };
    tensors.push_back(
        typed(name, unread_values(like.files().get_raw(name), quantized, take), like, type));
  }
}

const char* torch_name(DType type) {
  if (type == DType::F32) return "float32";
  return type == DType::F16 ? "float16" : "bfloat16";
}

void describe_weights(Json& config, DType type, bool tied) {
  if (config.contains("torch_dtype")) config["torch_dtype"] = torch_name(type);
  config.erase("quantization_config");
  config["dtype"] = torch_name(type);
  config["tie_word_embeddings"] = tied;
}

// Without a file of its own, transformers takes these tokens from the model's config.
Json tokens_of_config(const Config& config) {
  Json tokens = Json::object();
  for (const Config& place : {config.section("text_config"), config}) {
    for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
      if (place.has(key)) tokens[key] = place.json().at(key);
    }
  }
  return tokens;
}

Json generation_config(const ModelWeights& like, std::span<const std::int32_t> extra_end_tokens,
                       const Path& adapter) {
  const Path file = like.path() / kGenerationFile;
  const Json tokens = tokens_of_config(like.config());
  Json settings = is_file(file) ? read_json_object(file) : tokens;
  if (like.gguf() != nullptr) set_folder_sampling(saved_sampling(*like.gguf()), settings);
  set_folder_sampling(saved_sampling(adapter), settings);

  Json ends = settings.value("eos_token_id", Json());
  if (ends.is_null()) ends = tokens.value("eos_token_id", Json::array());
  if (!ends.is_array()) ends = Json::array({ends});
  for (const std::int32_t token : extra_end_tokens) {
    if (std::find(ends.begin(), ends.end(), token) != ends.end()) continue;
    ends.push_back(token);
    settings["eos_token_id"] = ends;
    // With this mark, transformers may rebuild the settings from config.json.
    settings.erase("_from_model_config");
  }
  return settings;
}

}  // namespace

std::vector<ViewTensor> model_tensors(const ModelWeights& like, std::span<const LazyModule> modules,
                                      bool tied, std::optional<DType> type) {
  ensure(modules.size() == like.modules().size(), "tensors to write for every module");
  const SavedNames saved(like);
  std::vector<ViewTensor> tensors;
  for (ModuleId id = 0; id < modules.size(); ++id) {
    const ModuleSpec& module = like.modules()[id];
    if (module.role == Role::Head && tied) continue;
    const auto& [weight, bias] = modules[id];
    ensure(weight.shape == module.weight_shape() && bias.has_value() == module.has_bias,
           "tensors to write to fit their module");
    // Its values differ by less than BF16 can tell, so transformers never narrows it.
    const bool stays_f32 = module.role == Role::SelectionBias && weight.type == DType::F32;
    split_as_saved(like, module, weight, [&](const std::string& name, const LazyTensor& values) {
      tensors.push_back(typed(saved(name), values, like, stays_f32 ? DType::F32 : type, id));
    });
    if (bias) tensors.push_back(typed(saved(module.bias_name()), *bias, like, type, id));
  }
  if (like.gguf() == nullptr) add_unread(like, type, tensors);
  return tensors;
}

std::vector<IntegerVector> model_integers(const ModelWeights& like) {
  const SavedNames saved(like);
  std::vector<IntegerVector> integers;
  for (const ModuleSpec& module : like.modules()) {
    if (module.role != Role::NgramEmbedding) continue;
    for (const auto& [name, values] : ngram_constants(module, like.spec())) {
      integers.push_back({saved(name), values});
    }
  }
  return integers;
}

void write_model_configs(const ModelWeights& like, bool tied, DType type,
                         std::span<const std::int32_t> extra_end_tokens, const Path& adapter,
                         const Path& folder) {
  Json config = like.config().json();
  describe_weights(config, type, tied);
  if (!like.wrapper().empty()) {
    describe_weights(config["text_config"], type, tied);
    for (const char* name : {"preprocessor_config.json", "processor_config.json"}) {
      const Path file = like.path() / name;
      if (is_file(file)) write_file_atomically(folder / name, read_file(file, Config::kMaxBytes));
    }
  }
  write_file_atomically(folder / "config.json", dump_json(config, 2) + "\n");
  write_file_atomically(folder / kGenerationFile,
                        dump_json(generation_config(like, extra_end_tokens, adapter), 2) + "\n");
}

void write_model(const ModelWeights& like, std::span<const LazyModule> modules, DType type,
                 std::span<const std::int32_t> extra_end_tokens, const Path& folder) {
  const bool tied = like.spec().tied_head;
  std::vector<OutputTensor> tensors;
  for (const ViewTensor& tensor : model_tensors(like, modules, tied, type)) {
    tensors.push_back({tensor.name, tensor.values, tensor.file_type});
  }
  make_folder(folder);
  TensorWriter writer;
  write_model_weights(folder, tensors, std::numeric_limits<Index>::max(), writer,
                      model_integers(like));
  write_model_configs(like, tied, type, extra_end_tokens, {}, folder);
}

}  // namespace graft
