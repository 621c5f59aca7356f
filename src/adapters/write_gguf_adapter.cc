#include <algorithm>
#include <cmath>

#include "adapters/factors.h"
#include "adapters/gguf_adapter.h"
#include "adapters/token_rows.h"
#include "platform/error.h"
#include "weights/gguf_view.h"

namespace graft {
namespace {

[[noreturn]] void refuse(const ModuleSpec& module, std::string_view part) {
  fail_input(
      "a GGUF adapter cannot hold {} '{}'; merge it with @format=gguf, or train with @targets "
      "that leave it out",
      part, module.name);
}

// llama.cpp loads factors for these, and then multiplies by the weight alone.
bool is_ignored(const ModuleSpec& module, const ModelSpec& spec) {
  const BlockSpec& block = spec.blocks[std::max(module.block, 0)];
  const bool is_latent = std::holds_alternative<MlaSpec>(block.mixer);
  switch (module.role) {
    case Role::Query:
    case Role::Head:
      return is_latent;
    case Role::PositionEmbedding:
    case Role::PerLayerEmbedding:
    case Role::PerLayerProjection:
    case Role::NgramEmbedding:
    case Role::QueryDown:
    case Role::QueryUp:
    case Role::LatentDown:
    case Role::LatentUp:
      return true;
    default:
      return false;
  }
}

void check_applies(const LoraPair& pair, const ModuleSpec& module, const ModelSpec& spec) {
  // No choice of --targets leaves these out.
  if ((spec.tied_head || is_ignored(module, spec)) && !selected_tokens(pair, module).empty()) {
    fail_input(
        "a GGUF adapter cannot hold the rows of '{}' that were trained for new tokens, since "
        "llama.cpp applies no LoRA to this model's head; merge it with @format=gguf",
        module.name);
  }
  const bool is_shared = module.role == Role::Embedding || module.role == Role::Head;
  // llama.cpp finds factors by their weight's name, which a tied head and its embedding share.
  if (is_shared && spec.tied_head) refuse(module, "LoRA on the tied weight");
  if (is_ignored(module, spec)) refuse(module, "what llama.cpp ignores: LoRA on");
  // Whether an expert's learned factor also multiplies the update depends on llama.cpp's release.
  if (module.role == Role::ExpertDown &&
      std::get<ExpertsSpec>(spec.blocks[module.block].feed_forward).dense) {
    refuse(module, "what llama.cpp may scale wrongly: LoRA on");
  }
}

/// The alpha that gives this pair's scale when it is divided by the rank.
float plain_alpha(const AdapterData& adapter, const LoraPair& pair) {
  return static_cast<float>(pair.alpha * (adapter.rslora ? std::sqrt(pair.rank()) : 1));
}

/// The commonest, but never 0, which llama.cpp takes for "no scale".
float shared_alpha(const AdapterData& adapter) {
  std::map<float, int> counts = {{1.0F, 0}};
  for (const LoraPair& pair : adapter.pairs) ++counts[plain_alpha(adapter, pair)];
  counts.erase(0.0F);
  return std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; })
      ->first;
}

LazyTensor times(const LazyTensor& tensor, float factor, const ModuleSpec& module) {
  return tensor.changed([factor, &module](Index /*first*/, std::span<float> values) {
    for (float& value : values) value *= factor;
    check_finite(values, module);
  });
}

// The rows of B that are for one piece's outputs.
LazyTensor cut(const LazyTensor& b, const ModuleSpec& module, const GgufPiece& piece) {
  if (piece.count == module.out) return b;
  Shape shape = b.shape;
  shape[shape.size() - 2] = piece.count;
  return b.with_rows(shape, [out = module.out, first = piece.first, count = piece.count](
                                Index row) { return row / count * out + first + row % count; });
}

// The pairs of two layers that share a tensor, on their way to become one.
struct Joint {
  ModuleSpec module;
  std::vector<PairPart> parts;
};

}  // namespace

GgufAdapterContents gguf_adapter_contents(const AdapterData& adapter, const ModelWeights& model,
                                          DType type) {
  for (const SavedModule& saved : adapter.saved) {
    refuse(model.modules()[saved.module], saved.weight ? "the saved weight of" : "the bias of");
  }
  const float alpha = shared_alpha(adapter);
  GgufAdapterContents contents;
  contents.metadata = {{"general.architecture", GgufValue::text(gguf_architecture(model))},
                       {"general.type", GgufValue::text("adapter")},
                       {"general.quantization_version", GgufValue::u32(2)},
                       {"adapter.type", GgufValue::text("lora")},
                       {"adapter.lora.alpha", GgufValue::f32(alpha)}};
  const auto add = [&](const std::string& name, const LazyTensor& values) {
    const bool fits = values.cols() % block_values(type) == 0;
    contents.tensors.push_back({name, values, fits ? type : DType::F16});
  };
  const auto add_pair = [&](const std::string& name, const LazyTensor& a, const LazyTensor& b) {
    add(name + ".weight.lora_a", a);
    add(name + ".weight.lora_b", b);
  };
  const auto store = std::make_shared<FactorStore>();
  contents.storage = store;
  std::map<std::string, Joint> joints;
  const std::vector<GgufPlace> places = gguf_places(model);
  for (const LoraPair& pair : adapter.pairs) {
    const ModuleSpec& module = model.modules()[pair.module];
    const GgufPlace& place = places[pair.module];
    check_applies(pair, module, model.spec());
    const LazyTensor a =
        in_stored_order(times(LazyTensor::of(pair.a), 1, module), lora_a_form(place.form));
    const LazyTensor b =
        in_stored_order(times(LazyTensor::of(pair.b), plain_alpha(adapter, pair) / alpha, module),
                        lora_b_form(place.form));
    if (place.joint) {
      Joint& joint = joints.try_emplace(place.joint->name, Joint{module}).first->second;
      joint.module.out = place.joint->rows;
      joint.parts.push_back({0, joint.parts.size(), place.joint->first, store->keep(a),
                             store->keep(b), 1 / static_cast<double>(pair.rank())});
      continue;
    }
    for (const GgufPiece& piece : place.pieces) {
      add_pair(piece.name, module.kind == ModuleKind::Embedding ? a.transposed() : a,
               cut(b, module, piece));
    }
  }
  for (const auto& [name, joint] : joints) {
    const JoinedPair pair = join_parts(joint.parts, joint.module, *store);
    // llama.cpp divides by the rank of the two together.
    const auto factor = static_cast<float>(pair.scale * static_cast<double>(pair.b.shape.back()));
    add_pair(name, LazyTensor::of(pair.a),
             LazyTensor::of(store->keep(times(LazyTensor::of(pair.b), factor, joint.module))));
  }
  return contents;
}

}  // namespace graft
