#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "weights/model_weights.h"

namespace graft {

inline constexpr Index kMaxLoraRank = 16384;
/// The way out of most refusals of an adapter.
inline constexpr std::string_view kCheckBase = "check that this is the model it was trained on";

/// A low-rank update of a linear layer, an embedding or each expert: W + scale * B A.
struct LoraPair {
  ModuleId module = 0;
  StoredTensor a;  // [rank, in], or [experts, rank, in]
  StoredTensor b;  // [out, rank], or [experts, out, rank]
  double alpha = 0;

  Index rank() const { return b.shape.back(); }
};

/// Tensors that an adapter holds in place of the base's, in transformers' shapes.
struct SavedModule {
  ModuleId module = 0;
  std::optional<StoredTensor> weight;
  std::optional<StoredTensor> bias;
  /// PEFT would train these. A mere copy of a base weight stays frozen.
  bool trained = false;
};

/// An adapter, resolved against one model. Both lists are in the order of its modules. Tensors are
/// of float types and in transformers' form, however the model is stored.
struct AdapterData {
  std::vector<LoraPair> pairs;
  std::vector<SavedModule> saved;
  bool rslora = false;
  double dropout = 0;
  /// Keeps the tensors' bytes alive.
  std::shared_ptr<const void> storage;

  float scale(const LoraPair& pair) const;
};

/// Whether the two pairs make the same product for a weight that their modules share.
bool mirror_each_other(const LoraPair& embedding, const LoraPair& head);

/// Throws InputError unless these values of an adapter, which are for `module`, are all finite.
void check_finite(std::span<const float> values, const ModuleSpec& module);

struct NewAdapter {
  /// transformers' module names, "all-linear", "experts" or "router".
  std::vector<std::string> targets;
  Index rank = 0;
  double alpha = 0;
  bool rslora = false;
  std::uint64_t seed = 0;
};

/// Throws InputError if the adapter has LoRA on a module that cannot take this dropout.
void check_dropout(const AdapterData& adapter, const ModelWeights& model, double dropout);

/// An adapter that changes nothing yet, drawn from PEFT's initial distributions.
AdapterData make_adapter(const ModelWeights& model, const NewAdapter& settings);
/// The same with shapes alone, for planning.
AdapterData outline_adapter(const ModelWeights& model, const NewAdapter& settings);

/// Whether `name` can be a model's in a request. The second throws InputError if not.
bool is_adapter_name(std::string_view name);
void check_adapter_name(std::string_view name);

bool is_adapter_folder(const Path& folder);

/// Reads a PEFT folder or a GGUF adapter. Throws InputError if any of it cannot be applied to
/// `model`.
AdapterData read_adapter(const Path& path, const ModelWeights& model, Reporter& reporter);

/// Writes adapter_model.safetensors in f32 and adapter_config.json, each atomically.
/// `base_name` is the model as the user named it.
void write_adapter(const AdapterData& adapter, const ModelWeights& model,
                   const std::string& base_name, const Path& folder);

}  // namespace graft
