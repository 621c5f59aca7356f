#pragma once

#include <span>

#include "graft/export.h"
#include "weights/gguf_view.h"

namespace graft {

inline bool is_type_mix(std::optional<ExportType> type) {
  return type == ExportType::Q4_0 || type == ExportType::Q4_K_M;
}

/// Gives each of a model's tensors the type that llama.cpp's quantiser gives it in `mix`, which is
/// Q4_0 or Q4_K_M, and says so in the metadata. Those that it would not quantise keep their types.
void apply_type_mix(ExportType mix, const ModelWeights& model, std::span<ViewTensor> tensors,
                    GgufMetadata& metadata);

/// Calls the file one of `type`, which is Q8_0, F16 or F32, if most of its values are.
void name_main_type(DType type, std::span<const OutputTensor> tensors, GgufMetadata& metadata);

}  // namespace graft
