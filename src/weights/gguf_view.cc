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

DType weight_type(const ModelWeights& model, DType stored, const ViewTensor& tensor,
                  std::optional<DType> wanted, DType floats) {
  if (stored == DType::FP4) return DType::MXFP4;
  if (const Gguf* file = model.gguf(); file != nullptr && !wanted) {
    return file->contains(tensor.name) ? file->get(tensor.name).type : stored;
  }
  return tensor.values.cols() % block_values(floats) == 0 ? floats : DType::F16;
}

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
  const DType floats = settings.type.value_or(model.float_type());
  const std::vector<GgufPlace> places = gguf_places(model);
  ensure(modules.size() == places.size(), "tensors to view for every module");
  std::vector<ViewTensor> tensors = other_tensors(model);
  for (ModuleId id = 0; id < places.size(); ++id) {
    const ModuleSpec& module = model.modules()[id];
    if (module.role == Role::Head && !writes_head(model, settings)) continue;
    const GgufPlace& place = places[id];
    const DType stored = model.tensors(id).weight.type;
    const LazyTensor whole = whole_weight(modules[id].weight, place, settings.recompute);
    for (const GgufPiece& piece : place.pieces) {
      ViewTensor own{.name = place.weight_name(piece),
                     .values = weight_piece(whole, module, place, piece),
                     .module = id,
                     .is_bare = module.kind == ModuleKind::Vector};
      if (place.joint && place.joint->first > 0) {
        ViewTensor& head =
            *std::ranges::find(tensors.rbegin(), tensors.rend(), own.name, &ViewTensor::name);
        head.values =
            LazyTensor::joined({head.values, own.values}, {place.joint->rows, own.values.cols()});
        head.second_module = id;
      } else {
        if (!place.stays_f32)
          own.file_type = weight_type(model, stored, own, settings.type, floats);
        if (stored == DType::FP4) own.repack = repacker(model.tensors(id), place, piece);
        tensors.push_back(std::move(own));
      }
      if (const std::optional<LazyTensor>& bias = modules[id].bias) {
        tensors.push_back({piece.name + ".bias", bias_piece(*bias, place, piece), DType::F32, id});
      }
    }
  }
  return tensors;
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
