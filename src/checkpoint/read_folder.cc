#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "checkpoint/checkpoint.h"

namespace graft {
namespace {

// Hands out each of a model's tensors once, under whatever prefix it was saved.
class TensorFinder {
 public:
  TensorFinder(const Safetensors& files, const Path& folder) : files_(files), folder_(folder) {
    for (const std::string& name : files.names()) {
      const auto [entry, fresh] = remaining_.emplace(bare_name(name), name);
      if (!fresh) {
        fail_input("{}: tensors '{:.200}' and '{:.200}' are the same weight; keep one of them",
                   folder_.string(), entry->second, name);
      }
    }
  }

  bool has(const std::string& name) const { return remaining_.contains(bare_name(name)); }

  StoredTensor take(const std::string& name, const Shape& shape) {
    const auto found = remaining_.find(bare_name(name));
    if (found == remaining_.end()) {
      fail_input(
          "{} has no tensor '{}', which its config.json calls for; check that the config and the "
          "weights are of the same language model",
          folder_.string(), name);
    }
    StoredTensor tensor = files_.get(found->second);
    if (tensor.shape != shape) {
      fail_input(
          "{}: tensor '{}' has shape {}, but config.json calls for {}; check that the config and "
          "the weights are of the same model",
          folder_.string(), found->second, format_shape(tensor.shape), format_shape(shape));
    }
    remaining_.erase(found);
    return tensor;
  }

  std::vector<std::string> remaining() const {
    std::vector<std::string> names;
    names.reserve(remaining_.size());
    for (const auto& entry : remaining_) names.push_back(entry.second);
    std::ranges::sort(names);
    return names;
  }

 private:
  const Safetensors& files_;
  const Path& folder_;
  std::map<std::string, std::string, std::less<>> remaining_;
};

void read_tensors(const Path& folder, CheckpointContents& model, Reporter& reporter) {
  TensorFinder finder(*model.files, folder);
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
    } else {
      const bool as_head = shared && &module == &embedding && finder.has(head.weight_name());
      tensors.weight = finder.take((as_head ? head : module).weight_name(), module.weight_shape());
    }
    if (module.has_bias) tensors.bias = finder.take(module.name + ".bias", {module.out});
    model.tensors.push_back(std::move(tensors));
  }
  model.unread = finder.remaining();

  if (tied && !same_values(model.tensors.front().weight, model.tensors.back().weight)) {
    tied = false;
    reporter.notice("config.json ties the head to the embedding, but they differ; using both");
  }
  if (tied) model.tensors.back() = model.tensors.front();
}

void report_unread(const Path& folder, const CheckpointContents& model, Reporter& reporter) {
  const std::string& wrapper = model.architecture.wrapper;
  std::vector<std::string> surprising;
  for (const std::string& name : model.unread) {
    // A wrapper's vision tower is expected; a stray tensor in the text model's blocks is not.
    const bool is_vision = !wrapper.empty() && !bare_name(name).starts_with("layers.");
    if (!is_vision && !is_derived_tensor(name) && !model.is_spare(name)) surprising.push_back(name);
  }
  if (!wrapper.empty()) {
    reporter.notice(fmt::format("using the {} text model of this {} checkpoint, without images",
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
    fail_input("{} is an adapter, not a model; name its base model and pass it with --adapter",
               folder.string());
  }
  return Config::read(file);
}

CheckpointContents read_folder(const Path& folder, Reporter& reporter) {
  CheckpointContents model{.config = read_folder_config(folder)};
  model.architecture = read_architecture(model.config);
  if (model.config.is_set("quantization_config")) {
    model.config.refuse("quantization_config", "but Graft does not read quantised weights");
  }
  model.files = std::make_shared<const Safetensors>(Safetensors::open_model(folder));
  read_tensors(folder, model, reporter);
  report_unread(folder, model, reporter);
  if (model.config.is_set("auto_map")) {
    reporter.warning(
        fmt::format("{}: 'auto_map' names Python code, which is not run; this is read as plain {}",
                    model.config.source(), model.architecture.family));
  }
  return model;
}

}  // namespace graft
