#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "families/gguf/family.h"
#include "families/saved_layout.h"
#include "platform/error.h"
#include "weights/lazy_module.h"
#include "weights/weight_samples.h"

namespace graft {
namespace {

// GGUF's writers drop leading axes of size 1, or keep them.
bool is_same_shape(Shape left, Shape right) {
  for (Shape* shape : {&left, &right}) {
    while (shape->size() > 1 && shape->front() == 1) shape->erase(shape->begin());
  }
  return left == right;
}

// A module's rows in their stored order: each group's run of each piece.
std::vector<StoredTensor> runs_of(std::span<const StoredTensor> pieces, Index groups) {
  std::vector<StoredTensor> runs;
  for (Index group = 0; group < groups; ++group) {
    for (const StoredTensor& piece : pieces) {
      const Index rows = piece.row_count() / groups;
      runs.push_back(piece.row_range(group * rows, rows));
    }
  }
  return runs;
}

class GgufReader {
 public:
  GgufReader(ModelContents& model, const GgufConfig& settings)
      : model_(model), file_(*model.gguf), drafts_(settings.drafts) {
    for (std::string& name : file_.names()) {
      if (!settings.tables.contains(name)) remaining_.insert(std::move(name));
    }
  }

  void read(Reporter& reporter) {
    const std::vector<GgufPlace> places = gguf_places(model_.architecture, &file_);
    for (ModuleId id = 0; id < places.size(); ++id) {
      const ModuleSpec& module = model_.architecture.modules[id];
      const bool shared = module.role == Role::Head && model_.architecture.spec.tied_head;
      ModuleTensors tensors = shared ? model_.tensors.front() : read_module(module, places[id]);
      model_.tensors.push_back(std::move(tensors));
    }
    for (const GgufPlace& place : places) {
      for (const GgufPiece& piece : place.pieces) {
        refuse_companions(place.joint ? place.joint->name : piece.name);
      }
    }
    fit_spec_to_places(model_.architecture, places);
    model_.stores_head = !model_.architecture.spec.tied_head;
    model_.unread.assign(remaining_.begin(), remaining_.end());
    report_unread(reporter);
  }

 private:
  StoredTensor take(const std::string& name, const Shape& shape) {
    StoredTensor tensor = file_.get(name);
    if (!is_same_shape(tensor.shape, shape)) {
      fail_input("{}: tensor '{}' has shape {}, but the metadata calls for {}; convert it again",
                 file_.source(), name, format_shape(tensor.shape), format_shape(shape));
    }
    tensor.shape = shape;
    remaining_.erase(name);
    return tensor;
  }

  ModuleTensors read_module(const ModuleSpec& module, const GgufPlace& place) {
    Shape shape = module.weight_shape();
    if (!file_.contains(place.weight_name(place.pieces.front()))) {
      if (module.role == Role::StreamScale) return {model_.keep({1}, shape)};
      if (module.role == Role::Query && file_.contains(place.name + "kv.weight")) {
        fail_input(
            "{} has its queries, keys and values fused, which Graft does not read in this "
            "family; convert it without --fuse-qkv",
            file_.source());
      }
    }
    if (place.form.transposed) std::swap(shape.end()[-2], shape.back());
    ModuleTensors tensors{.form = place.form};
    tensors.form.offset = 0;
    std::vector<StoredTensor> runs = take_runs(module, place);
    if (module.kind != ModuleKind::Experts && runs.size() == 1) {
      tensors.weight = runs.front();
      tensors.weight.shape = shape;
    } else if (place.pieces.front().transposed) {
      tensors.weight = assemble(runs, place, shape);
      tensors.decoded_from = coarsest_type(runs);
    } else {
      tensors.weight = {runs.front().type, shape};
      tensors.parts = std::move(runs);
    }
    if (place.is_computed()) tensors.weight = undo_computation(tensors.weight, place);
    if (module.has_bias) tensors.bias = take_bias(module, place);
    return tensors;
  }

  std::vector<StoredTensor> take_runs(const ModuleSpec& module, const GgufPlace& place) {
    const GgufPiece& first = place.pieces.front();
    if (place.joint) {
      const StoredTensor both = take(place.weight_name(first), {place.joint->rows, module.in});
      return {both.row_range(place.joint->first, module.out)};
    }
    std::vector<StoredTensor> taken;
    // Until April 2024 each expert had tensors of its own.
    if (module.kind == ModuleKind::Experts && file_.contains(name_of_expert(first, 0))) {
      for (Index expert = 0; expert < module.experts; ++expert) {
        for (const GgufPiece& piece : place.pieces) {
          taken.push_back(take(name_of_expert(piece, expert), {piece.count, module.in}));
        }
      }
      return taken;
    }
    for (const GgufPiece& piece : place.pieces) {
      taken.push_back(take(place.weight_name(piece), place.weight_shape(module, piece)));
    }
    return place.groups > 0 ? runs_of(taken, place.groups) : taken;
  }

  static std::string name_of_expert(const GgufPiece& piece, Index expert) {
    return fmt::format("{}.{}.weight", piece.name.substr(0, piece.name.rfind("_exps")), expert);
  }

  // Rows that the file holds as columns cannot be used in place.
  StoredTensor assemble(std::span<const StoredTensor> runs, const GgufPlace& place,
                        const Shape& shape) {
    std::vector<LazyTensor> parts;
    for (const StoredTensor& run : runs) {
      const LazyTensor part = LazyTensor::of(run);
      const bool transposed = place.pieces[parts.size() % place.pieces.size()].transposed;
      parts.push_back(transposed ? part.transposed() : part);
    }
    return model_.keep(LazyTensor::joined(std::move(parts), shape).to_f32(), shape);
  }

  // An offset comes off exactly, and a decay's logarithm to within f32's rounding.
  StoredTensor undo_computation(const StoredTensor& stored, const GgufPlace& place) {
    std::vector<float> values = stored.to_f32();
    for (float& value : values) {
      if (place.as_decay && (value > 0 || std::isnan(value))) {
        fail_input("{}: tensor '{}' holds {}, but a rate of decay is below zero; convert it again",
                   file_.source(), place.name, value);
      }
      value = place.model_value(value);
    }
    return model_.keep(std::move(values), stored.shape);
  }

  StoredTensor take_bias(const ModuleSpec& module, const GgufPlace& place) {
    std::vector<StoredTensor> pieces;
    pieces.reserve(place.pieces.size());
    for (const GgufPiece& piece : place.pieces) {
      pieces.push_back(take(piece.name + ".bias", place.bias_shape(piece)));
    }
    if (pieces.size() == 1) return pieces.front();
    std::vector<float> values;
    for (const StoredTensor& run : runs_of(pieces, std::max<Index>(place.groups, 1))) {
      std::ranges::copy(run.to_f32(), std::back_inserter(values));
    }
    return model_.keep(std::move(values), module.bias_shape());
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
    const auto stray = std::ranges::find_if(remaining_, [&](const std::string& name) {
      return !is_tower(name) && !drafts_.contains(name) &&
             !is_spare_tensor(name, model_.architecture);
    });
    if (stray == remaining_.end()) return;
    reporter.warning(fmt::format(
        "{}: the metadata has no use for some of the tensors, such as '{:.200}'; `graft inspect` "
        "lists them",
        file_.source(), *stray));
  }

  ModelContents& model_;
  const Gguf& file_;
  const std::set<std::string>& drafts_;
  std::set<std::string> remaining_;
};

}  // namespace

ModelContents read_gguf(std::shared_ptr<const Gguf> file, Reporter& reporter) {
  const GgufConfig settings = read_gguf_config(*file);
  ModelContents model{.config = settings.config,
                      .architecture = read_architecture(settings.config),
                      .gguf = std::move(file)};
  GgufReader(model, settings).read(reporter);
  return model;
}

}  // namespace graft
