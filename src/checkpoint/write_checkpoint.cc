#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/checkpoint.h"
#include "formats/model_files.h"

namespace graft {
namespace {

constexpr const char* kGenerationFile = "generation_config.json";

bool is_file(const Path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored);
}

std::vector<TensorToWrite> list_tensors(const Checkpoint& like,
                                        std::span<const ModuleTensors> modules, DType type) {
  std::vector<TensorToWrite> tensors;
  for (ModuleId id = 0; id < modules.size(); ++id) {
    const ModuleSpec& module = like.modules()[id];
    if (module.role == Role::Head && like.spec().tied_head) continue;
    const auto& [weight, bias, form] = modules[id];
    ensure(weight.shape == module.weight_shape() && bias.has_value() == module.has_bias,
           "tensors to write to fit their module");
    tensors.push_back({module.name + ".weight", weight, type});
    if (bias) tensors.push_back({module.name + ".bias", *bias, type});
  }
  return tensors;
}

// A vision model stays whole, and keeps one style of names throughout: the one that it came in.
void add_wrapper(const Checkpoint& like, DType type, std::vector<TensorToWrite>& tensors) {
  std::map<std::string, std::string, std::less<>> stored_names;
  for (const std::string& name : like.files().names()) stored_names.emplace(bare_name(name), name);
  for (TensorToWrite& tensor : tensors) {
    const auto stored = stored_names.find(bare_name(tensor.name));
    if (stored != stored_names.end()) tensor.name = stored->second;
  }
  for (const std::string& name : like.unread()) {
    if (!is_derived_tensor(name)) tensors.push_back({name, like.files().get(name), type});
  }
}

const char* torch_name(DType type) {
  if (type == DType::F32) return "float32";
  return type == DType::F16 ? "float16" : "bfloat16";
}

void describe_weights(Json& config, DType type, bool tied) {
  if (config.contains("torch_dtype")) config["torch_dtype"] = torch_name(type);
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
  const Path file = like.folder() / kGenerationFile;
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

void write_checkpoint(const Checkpoint& like, std::span<const ModuleTensors> modules, DType type,
                      std::span<const std::int32_t> extra_end_tokens, const Path& folder) {
  ensure(modules.size() == like.modules().size(), "tensors to write for every module");
  make_folder(folder);
  std::vector<TensorToWrite> tensors = list_tensors(like, modules, type);
  Json config = like.config().json();
  describe_weights(config, type, like.spec().tied_head);
  if (!like.wrapper().empty()) {
    add_wrapper(like, type, tensors);
    describe_weights(config["text_config"], type, like.spec().tied_head);
    for (const char* name : {"preprocessor_config.json", "processor_config.json"}) {
      const Path file = like.folder() / name;
      if (is_file(file)) write_file_atomically(folder / name, read_file(file, Config::kMaxBytes));
    }
  }
  write_safetensors(folder / kWeightsFile, tensors);
  write_file_atomically(folder / "config.json", dump_json(config, 2) + "\n");
  write_file_atomically(folder / kGenerationFile,
                        dump_json(generation_config(like, extra_end_tokens), 2) + "\n");
}

}  // namespace graft
