#include <algorithm>
#include <utility>

#include "families/saved_layout.h"
#include "formats/model_files.h"
#include "platform/error.h"
#include "weights/model_weights.h"
#include "weights/tensor_finder.h"

namespace graft {
namespace {

void read_tensors(const Path& folder, const QuantizedWeights& quantized, ModelContents& model,
                  Reporter& reporter) {
  TensorFinder finder(*model.files, quantized, folder);
  const std::vector<ModuleSpec>& modules = model.architecture.modules;
  const ModuleSpec& embedding = modules.front();
  const ModuleSpec& head = modules.back();
  bool& tied = model.architecture.spec.tied_head;
  model.stores_head = finder.has(head.weight_name()) && finder.has(embedding.weight_name());

  for (const ModuleSpec& module : modules) {
    ModuleTensors tensors;
    // A tied weight may be saved under either name, or both.
    const bool shared = tied && !finder.has(module.weight_name());
    if (shared && &module == &head) {
      tensors.weight = model.tensors.front().weight;
    } else if (module.kind == ModuleKind::Experts) {
      tensors = finder.take_experts(module, interleaves_gates(model.architecture.spec, module));
    } else if (module.role == Role::NgramEmbedding) {
      tensors = finder.take_ngram_table(module, model.architecture.spec);
    } else {
      const bool as_head = shared && &module == &embedding && finder.has(head.weight_name());
      tensors = finder.take_weight((as_head ? head : module).weight_name(), module);
    }
    if (module.has_bias) tensors.bias = finder.take_floats(module.bias_name(), module.bias_shape());
    model.tensors.push_back(std::move(tensors));
  }
  model.unread = finder.remaining();

  if (tied && !same_values(model.tensors.front().weight, model.tensors.back().weight)) {
    tied = false;
    reporter.notice("config.json ties the head to the embedding, but they differ; using both");
  }
  if (tied) model.tensors.back() = model.tensors.front();
}

void report_unread(const Path& folder, const ModelContents& model, Reporter& reporter) {
  const std::string& wrapper = model.architecture.wrapper;
  std::vector<std::string> surprising;
  for (const std::string& name : model.unread) {
    // A wrapper's vision tower is expected; a stray tensor in the text model's blocks is not.
    const bool is_vision = !wrapper.empty() && !bare_name(name).starts_with("layers.");
    // Activations are never rounded to FP8, so they need no scale.
    const bool is_spare =
        is_spare_tensor(name, model.architecture) || name.ends_with("activation_scale");
    if (!is_vision && !is_derived_tensor(name) && !is_spare) surprising.push_back(name);
  }
  if (!wrapper.empty()) {
    reporter.notice(fmt::format("using the {} text model of this {} model, without images",
                                model.architecture.family, wrapper));
  }
  if (!surprising.empty()) {
    reporter.warning(fmt::format(
        "{}: config.json has no use for {} of the tensors, such as '{:.200}'; `graft inspect` "
        "lists them",
        folder.string(), surprising.size(), surprising.front()));
  }
}

}  // namespace

Config read_folder_config(const Path& folder) {
  std::error_code ignored;
  const Path file = folder / "config.json";
  if (!exists(file, ignored) && exists(folder / "adapter_config.json", ignored)) {
    fail_input("{} is an adapter, not a model; name its base model and pass it with @adapter",
               folder.string());
  }
  if (!exists(file, ignored) && is_directory(folder, ignored)) {
    const std::vector<std::string> names = list_model_folder(folder);
    const auto is_gguf = [](const std::string& name) { return name.ends_with(".gguf"); };
    if (std::ranges::any_of(names, is_gguf)) refuse_missing_weights(folder.string(), names);
  }
  return Config::read(file);
}

ModelContents read_folder(const Path& folder, Reporter& reporter) {
  ModelContents model{.config = read_folder_config(folder)};
  model.architecture = read_architecture(model.config);
  const QuantizedWeights quantized(model.config);
  model.files = std::make_shared<const Safetensors>(Safetensors::open_model(folder));
  read_tensors(folder, quantized, model, reporter);
  report_unread(folder, model, reporter);
  if (model.config.is_set("auto_map")) {
    reporter.warning(
        fmt::format("{}: 'auto_map' names Python code, which is not run; this is read as plain {}",
                    model.config.source(), model.architecture.family));
  }
  return model;
}

}  // namespace graft
