#include "checkpoint/write_checkpoint.h"

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/quantized_weights.h"
#include "formats/write_safetensors.h"

namespace graft {
namespace {

constexpr const char* kGenerationFile = "generation_config.json";

bool is_file(const Path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored);
}

ViewTensor typed(std::string name, const LazyTensor& values, const Checkpoint& like,
                 std::optional<DType> type, std::optional<ModuleId> module = {}) {
  if (!type) type = like.gguf() || is_quantized(values.type) ? like.float_type() : values.type;
  return {std::move(name), values, *type, module};
}

// A vision model stays whole, and keeps one style of names throughout: the one that it came in.
void add_wrapper(const Checkpoint& like, std::optional<DType> type,
                 std::vector<ViewTensor>& tensors) {
  std::map<std::string, std::string, std::less<>> stored_names;
  for (const std::string& name : like.files().names()) stored_names.emplace(bare_name(name), name);
  for (ViewTensor& tensor : tensors) {
    const auto stored = stored_names.find(bare_name(tensor.name));
    if (stored != stored_names.end()) tensor.name = stored->second;
  }
  const QuantizedWeights quantized(like.config());
  // A weight's name sorts before those of its scales, which leave with it.
  std::set<std::string> remaining(like.unread().begin(), like.unread().end());
  while (!remaining.empty()) {
    const std::string name = remaining.extract(remaining.begin()).value();
    if (is_derived_tensor(name) || name.ends_with(".activation_scale")) continue;
    const RawTensor raw = like.files().get_raw(name);
    const std::optional<StoredTensor> decoded =
        quantized.read(raw, [&](std::string_view suffix) -> std::optional<RawTensor> {
          const std::string companion = name + std::string(suffix);
          if (remaining.erase(companion) == 0) return std::nullopt;
          return like.files().get_raw(companion);
        });
    tensors.push_back(
        typed(name, LazyTensor::of(decoded ? *decoded : raw.as_floats()), like, type));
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

Json generation_config(const Checkpoint& like, std::span<const std::int32_t> extra_end_tokens) {
  const Path file = like.path() / kGenerationFile;
  const Json tokens = tokens_of_config(like.config());
  Json settings = is_file(file) ? read_json_object(file) : tokens;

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

std::vector<ViewTensor> checkpoint_tensors(const Checkpoint& like,
                                           std::span<const LazyModule> modules, bool tied,
                                           std::optional<DType> type) {
  ensure(modules.size() == like.modules().size(), "tensors to write for every module");
  std::vector<ViewTensor> tensors;
  for (ModuleId id = 0; id < modules.size(); ++id) {
    const ModuleSpec& module = like.modules()[id];
    if (module.role == Role::Head && tied) continue;
    const auto& [weight, bias] = modules[id];
    ensure(weight.shape == module.weight_shape() && bias.has_value() == module.has_bias,
           "tensors to write to fit their module");
    tensors.push_back(typed(module.weight_name(), weight, like, type, id));
    if (bias) tensors.push_back(typed(module.name + ".bias", *bias, like, type, id));
  }
  if (!like.wrapper().empty()) add_wrapper(like, type, tensors);
  return tensors;
}

void write_checkpoint_configs(const Checkpoint& like, bool tied, DType type,
                              std::span<const std::int32_t> extra_end_tokens, const Path& folder) {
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
                        dump_json(generation_config(like, extra_end_tokens), 2) + "\n");
}

void write_checkpoint(const Checkpoint& like, std::span<const ModuleTensors> modules, DType type,
                      std::span<const std::int32_t> extra_end_tokens, const Path& folder) {
  std::vector<LazyModule> lazy;
  lazy.reserve(modules.size());
  for (const ModuleTensors& module : modules) lazy.push_back(lazy_module(module));
  const bool tied = like.spec().tied_head;
  std::vector<OutputTensor> tensors;
  for (const ViewTensor& tensor : checkpoint_tensors(like, lazy, tied, type)) {
    tensors.push_back({tensor.name, tensor.values, tensor.file_type});
  }
  make_folder(folder);
  TensorWriter writer;
  write_model_weights(folder, tensors, std::numeric_limits<Index>::max(), writer);
  write_checkpoint_configs(like, tied, type, extra_end_tokens, folder);
}

}  // namespace graft
