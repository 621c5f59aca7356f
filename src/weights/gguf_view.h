#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "families/gguf/family.h"
#include "formats/tensor_writer.h"
#include "graft/gguf.h"
#include "graft/options.h"
#include "weights/lazy_module.h"

namespace graft {

/// "general.architecture", and a place for each of the model's modules.
std::string gguf_architecture(const ModelWeights& model);
std::vector<GgufPlace> gguf_places(const ModelWeights& model);

/// What a model's weight becomes by way of the converter's file, or nothing if that leaves it as it
/// is.
std::optional<std::vector<float>> rounded_by_converter(const StoredTensor& weight,
                                                       const GgufPlace& place);

struct ViewTensor {
  std::string name;
  LazyTensor values;
  /// The type that the converter would store it in.
  DType file_type = DType::F32;
  /// Empty for a table that is computed from the config, and for what a GGUF holds beside its
  /// model.
  std::optional<ModuleId> module;
  /// The module whose rows follow the first one's.
  std::optional<ModuleId> second_module;
  /// It is its module's weight, though its name may end in "bias".
  bool is_bare = false;
  /// If set, it writes rows as MXFP4 with the very bits that the model has.
  decltype(OutputTensor::encode) repack;

  /// Whether it holds one of these modules' weights, or one of those modules' biases.
  bool holds_any(const std::set<ModuleId>& weights, const std::set<ModuleId>& biases) const;
  /// Ready to be written as it is.
  OutputTensor output() const;
};

struct ViewSettings {
  /// The converter's --outtype: F32, F16, BF16 or Q8_0. If empty, a GGUF's tensors keep their
  /// types, and a folder takes its own float type.
  std::optional<DType> type;
  Recompute recompute = Recompute::AsConverted;
  /// Writes a head even if the model ties it to the embedding.
  bool untie_head = false;
};

/// The tensors of the GGUF file of `model`, with the values of `modules`.
std::vector<ViewTensor> view_tensors(const ModelWeights& model, std::span<const LazyModule> modules,
                                     const ViewSettings& settings);

/// The same list with the model's own values, whose bytes are kept wherever the type is.
std::vector<ViewTensor> view_tensors(const ModelWeights& model, const ViewSettings& settings);

/// "general.file_type" for a file that is mostly of one of the converter's types.
std::int64_t gguf_file_type(DType type);

/// Its metadata, with the tokenizer's if the model has one. Throws InputError if GGUF cannot
/// describe the model's mathematics.
GgufMetadata view_metadata(const ModelWeights& model, const ViewSettings& settings,
                           Reporter& reporter);

}  // namespace graft
