#include "weights/gguf_view.h"

#include <algorithm>
#include <memory>

#include "platform/error.h"
#include "tensor/scales.h"

namespace graft {
namespace {

LazyTensor owning(std::vector<float> values) {
  const auto kept = std::make_shared<const std::vector<float>>(std::move(values));
  return {.shape = {std::ssize(*kept)}, .decode = [kept](Index /*first*/, std::span<float> to) {
            std::ranges::copy(*kept, to.begin());
          }};
}

// What belongs to no module.
std::vector<ViewTensor> other_tensors(const ModelWeights& model) {
  std::vector<ViewTensor> tensors;
  if (const Gguf* file = model.gguf()) {
    const GgufConfig settings = read_gguf_config(*file);
    for (const std::string& name : settings.tables) {
      tensors.push_back({name, LazyTensor::of(file->get(name))});
    }
    for (const std::string& name : settings.drafts) {
      tensors.push_back({name, LazyTensor::of(file->get(name)), file->get(name).type});
    }
    return tensors;
  }
  Reporter warned_with_the_metadata;
  for (auto& [name, values] :
       write_gguf_config(model.architecture(), warned_with_the_metadata).tables) {
    tensors.push_back({name, owning(std::move(values))});
  }
  return tensors;
}

bool writes_head(const ModelWeights& model, const ViewSettings& settings) {
  const bool differs = settings.untie_head || !model.spec().tied_head;
  if (!find_gguf_family(model.architecture()).always_tied) return differs || model.stores_head();
  if (differs) {
    fail_input(
        "{}: the head differs from the embedding, and llama.cpp always ties a {} model's; export "
        "it with @format=hf",
        model.path().string(), model.family());
  }
  return false;
}

float rounded_to_f16(float value) { return f16_to_f32(f32_to_f16(value)); }

// A module's weight in its stored form, before it is cut into pieces.
LazyTensor whole_weight(const LazyTensor& weight, const GgufPlace& place, Recompute recompute) {
  LazyTensor whole =
      in_stored_order(place.form.transposed ? weight.transposed() : weight, place.form);
  if (!place.is_computed()) return whole;
  const bool rounds = recompute == Recompute::AsConverted && whole.type == DType::F16;
  return whole.changed([place, rounds](Index /*first*/, std::span<float> values) {
    for (float& value : values) {
      value = rounds ? rounded_to_f16(place.stored_value(value)) : place.stored_value(value);
    }
  });
}

// From a piece's rows to those of the whole.
std::function<Index(Index)> rows_of(const GgufPiece& piece, const GgufPlace& place) {
  const Index group_size = place.pieces.back().first + place.pieces.back().count;
  return [first = piece.first, count = piece.count, group_size](Index row) {
    return row / count * group_size + first + row % count;
  };
}

LazyTensor weight_piece(LazyTensor whole, const ModuleSpec& module, const GgufPlace& place,
                        const GgufPiece& piece) {
  Shape shape = place.weight_shape(module, piece);
  if (place.pieces.size() == 1) {
    whole.shape = std::move(shape);
    return whole;
  }
  if (!piece.transposed) return whole.with_rows(std::move(shape), rows_of(piece, place));
  std::swap(shape.end()[-2], shape.back());
  return whole.with_rows(std::move(shape), rows_of(piece, place)).transposed();
}

LazyTensor bias_piece(const LazyTensor& bias, const GgufPlace& place, const GgufPiece& piece) {
  LazyTensor whole = in_stored_order(bias, bias_form(place.form));
  if (place.pieces.size() == 1) return whole;
  const auto decode = [whole, from = piece.first, count = piece.count](Index first,
                                                                       std::span<float> values) {
    std::vector<float> row(whole.cols());
    for (; !values.empty(); values = values.subspan(count)) {
      whole.decode(first++, row);
      std::copy_n(row.begin() + from, count, values.begin());
    }
  };
  return {.type = whole.type, .shape = place.bias_shape(piece), .decode = decode};
}

// `stored` has a part for each expert, in transformers' order.
decltype(OutputTensor::encode) repacker(const ModuleTensors& stored, const GgufPlace& place,
                                        const GgufPiece& piece) {
  ensure(std::ssize(stored.parts) == place.groups && !stored.form.outputs, "whole FP4 experts");
  return [parts = stored.parts, order = place.form.outputs, row_of = rows_of(piece, place)](
             Index first, std::span<const float> values, std::byte* to) {
    const Index rows = parts.front().row_count();
    const Index cols = parts.front().row_length();
    for (Index row = 0; row * cols < std::ssize(values); ++row) {
      const Index source = order.model(row_of(first + row));
      repack_as_mxfp4(parts[source / rows], source % rows, 1,
                      to + row * storage_bytes(DType::MXFP4, cols));
    }
  };
}

class Viewer {
 public:
  Viewer(const ModelWeights& model, const ViewSettings& settings)
      : model_(model),
        settings_(settings),
        float_type_(settings.type.value_or(model.float_type())),
        places_(gguf_places(model)) {}

  std::vector<ViewTensor> tensors(std::span<const LazyModule> modules) && {
    ensure(modules.size() == places_.size(), "tensors to view for every module");
    tensors_ = other_tensors(model_);
    for (ModuleId id = 0; id < places_.size(); ++id) {
      if (model_.modules()[id].role == Role::Head && !writes_head(model_, settings_)) continue;
      const GgufPlace& place = places_[id];
      const LazyTensor whole = whole_weight(modules[id].weight, place, settings_.recompute);
      for (const GgufPiece& piece : place.pieces) {
        add_weight(id, piece, weight_piece(whole, model_.modules()[id], place, piece));
        if (const std::optional<LazyTensor>& bias = modules[id].bias) {
          tensors_.push_back(
              {piece.name + ".bias", bias_piece(*bias, place, piece), DType::F32, id});
        }
      }
    }
    return std::move(tensors_);
  }

 private:
  void add_weight(ModuleId id, const GgufPiece& piece, LazyTensor values) {
    const GgufPlace& place = places_[id];
    const std::string name = place.weight_name(piece);
    if (place.joint && place.joint->first > 0) {
      ViewTensor& head =
          *std::ranges::find(tensors_.rbegin(), tensors_.rend(), name, &ViewTensor::name);
      head.values = LazyTensor::joined({head.values, values}, {place.joint->rows, values.cols()});
      head.second_module = id;
      return;
    }
    const DType type = weight_type(id, name, values.cols());
    tensors_.push_back({.name = name,
                        .values = std::move(values),
                        .file_type = type,
                        .module = id,
                        .is_bare = model_.modules()[id].kind == ModuleKind::Vector});
    if (model_.tensors(id).weight.type == DType::FP4) {
      tensors_.back().repack = repacker(model_.tensors(id), place, piece);
    }
  }

  DType weight_type(ModuleId id, const std::string& name, Index cols) const {
    const DType stored = model_.tensors(id).weight.type;
    if (places_[id].stays_f32) return DType::F32;
    if (stored == DType::FP4) return DType::MXFP4;
    if (const Gguf* file = model_.gguf(); file != nullptr && !settings_.type) {
      return file->contains(name) ? file->get(name).type : stored;
    }
    return cols % block_values(float_type_) == 0 ? float_type_ : DType::F16;
  }

  const ModelWeights& model_;
  const ViewSettings& settings_;
  DType float_type_;
  std::vector<GgufPlace> places_;
  std::vector<ViewTensor> tensors_;
};

}  // namespace

std::string gguf_architecture(const ModelWeights& model) {
  if (model.gguf() != nullptr) return model.gguf()->text("general.architecture");
  return gguf_architecture(model.architecture());
}

std::vector<GgufPlace> gguf_places(const ModelWeights& model) {
  std::vector<GgufPlace> places = gguf_places(model.architecture(), model.gguf());
  if (model.gguf() != nullptr) return places;
  for (const GgufJoin& join : find_gguf_family(model.architecture()).joins) {
    for (ModuleId id = 0; !join.is_written && id < places.size(); ++id) {
      const Role role = model.modules()[id].role;
      if (role == join.head || role == join.tail) places[id].joint.reset();
    }
  }
  return places;
}

std::optional<std::vector<float>> rounded_by_converter(const StoredTensor& weight,
                                                       const GgufPlace& place) {
  if (!place.is_computed() || weight.type != DType::F16) return std::nullopt;
  std::vector<float> values = weight.to_f32();
  for (float& value : values) {
    value = place.model_value(rounded_to_f16(place.stored_value(value)));
  }
  return values;
}

std::vector<ViewTensor> view_tensors(const ModelWeights& model, std::span<const LazyModule> modules,
                                     const ViewSettings& settings) {
  return Viewer(model, settings).tensors(modules);
}

std::vector<ViewTensor> view_tensors(const ModelWeights& model, const ViewSettings& settings) {
  std::vector<ViewTensor> tensors = view_tensors(model, lazy_modules(model), settings);
  const Gguf* file = model.gguf();
  if (file == nullptr) return tensors;
  // The way through transformers' form would lose the bytes of reordered columns, and a decay's
  // last place.
  for (ViewTensor& tensor : tensors) {
    if (file->contains(tensor.name)) tensor.values = LazyTensor::of(file->get(tensor.name));
  }
  return tensors;
}

bool ViewTensor::holds_any(const std::set<ModuleId>& weights,
                           const std::set<ModuleId>& biases) const {
  const std::set<ModuleId>& changed = !is_bare && name.ends_with("bias") ? biases : weights;
  return (module && changed.contains(*module)) ||
         (second_module && changed.contains(*second_module));
}

OutputTensor ViewTensor::output() const {
  return {name, values, file_type, file_type == DType::MXFP4 ? repack : nullptr};
}

}  // namespace graft
