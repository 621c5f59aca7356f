#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "checkpoint/contents.h"
#include "families/gguf/family.h"

namespace graft {
namespace {

class GgufReader {
 public:
  GgufReader(CheckpointContents& model, const std::set<std::string>& tables)
      : model_(model), file_(*model.gguf) {
    for (std::string& name : file_.names()) {
      if (!tables.contains(name)) remaining_.insert(std::move(name));
    }
  }

  void read(Reporter& reporter) {
    const std::vector<GgufPlace> places = gguf_places(model_.architecture);
    for (ModuleId id = 0; id < places.size(); ++id) {
      const ModuleSpec& module = model_.architecture.modules[id];
      const bool shared = module.role == Role::Head && model_.architecture.spec.tied_head;
      ModuleTensors tensors = shared ? model_.tensors.front() : read_module(module, places[id]);
      model_.tensors.push_back(std::move(tensors));
      refuse_companions(places[id].name);
    }
    model_.stores_head = !model_.architecture.spec.tied_head;
    model_.unread.assign(remaining_.begin(), remaining_.end());
    report_unread(reporter);
  }

 private:
  StoredTensor take(const std::string& name, const Shape& shape) {
    StoredTensor tensor = file_.get(name);
    if (tensor.shape != shape) {
      fail_input("{}: tensor '{}' has shape {}, but the metadata calls for {}; convert it again",
                 file_.source(), name, format_shape(tensor.shape), format_shape(shape));
    }
    remaining_.erase(name);
    return tensor;
  }

  ModuleTensors read_module(const ModuleSpec& module, const GgufPlace& place) {
    Shape shape = module.weight_shape();
    if (!file_.contains(place.name + ".weight")) {
      if (module.role == Role::StreamScale) return {model_.keep({1}, shape)};
      if (module.role == Role::Query && file_.contains(place.name + "kv.weight")) {
        fail_input(
            "{} has its queries, keys and values fused, which Graft does not read in this "
            "family; convert it without --fuse-qkv",
            file_.source());
      }
    }
    if (place.form.transposed) std::ranges::reverse(shape);
    ModuleTensors tensors{.weight = take(place.name + ".weight", shape), .form = place.form};
    if (module.has_bias) tensors.bias = take(place.name + ".bias", {module.out});
    if (const float offset = std::exchange(tensors.form.offset, 0); offset != 0) {
      // Exact for whatever the converter wrote, so adding it again gives the file's value.
      std::vector<float> values = tensors.weight.to_f32();
      for (float& value : values) value -= offset;
      tensors.weight = model_.keep(std::move(values), shape);
    }
    return tensors;
  }

  // llama.cpp would apply a bias or a scale that lies beside a weight.
  void refuse_companions(const std::string& module) const {
    const auto next = remaining_.lower_bound(module + ".");
    if (next == remaining_.end() || !next->starts_with(module + ".")) return;
    fail_input("{}: tensor '{:.200}' would be left unused, since a {} model has none like it",
               file_.source(), *next, model_.architecture.family);
  }

  void report_unread(Reporter& reporter) const {
    const auto is_tower = [](std::string_view name) {
      return name.starts_with("v.") || name.starts_with("a.") || name.starts_with("mm.");
    };
    if (std::ranges::any_of(remaining_, is_tower)) {
      reporter.notice("using the text model of this file, without images or sound");
    }
    const auto stray = std::ranges::find_if(remaining_, [&](std::string_view name) {
      return !is_tower(name) && !model_.is_spare(name);
    });
    if (stray == remaining_.end()) return;
    reporter.warning(fmt::format(
        "{}: the metadata has no use for some of the tensors, such as '{:.200}'; `graft inspect` "
        "lists them",
        file_.source(), *stray));
  }

  CheckpointContents& model_;
  const Gguf& file_;
  std::set<std::string> remaining_;
};

}  // namespace

CheckpointContents read_gguf(std::shared_ptr<const Gguf> file, Reporter& reporter) {
  const GgufConfig settings = read_gguf_config(*file);
  CheckpointContents model{.config = settings.config,
                           .architecture = read_architecture(settings.config),
                           .gguf = std::move(file)};
  GgufReader(model, settings.tables).read(reporter);
  if (find_gguf_family(model.architecture).pairs_neighbours) {
    for (BlockSpec& block : model.architecture.spec.blocks) {
      std::get<AttentionSpec>(block.mixer).neighbour_pairs = true;
    }
  }
  return model;
}

}  // namespace graft
