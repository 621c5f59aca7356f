#pragma once

#include <span>

#include "checkpoint/gguf_view.h"
#include "graft/export.h"

namespace graft {

/// Gives each of a model's tensors the type that llama.cpp's quantiser gives it in `mix`, which is
/// Q4_0 or Q4_K_M, and says so in the metadata. Those that it would not quantise keep their types.
void apply_type_mix(ExportType mix, const Checkpoint& model, std::span<ViewTensor> tensors,
                    GgufMetadata& metadata);

}  // namespace graft
