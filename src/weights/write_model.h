#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "formats/write_safetensors.h"
#include "weights/gguf_view.h"

// The two halves of a Hugging Face folder that holds `like`'s model with other weights.
namespace graft {

/// In `type`. Without one, a folder's float tensors keep their own types, and all others take the
/// model's float type. A `tied` head's entry is ignored. A vision model stays whole, and so
/// do layers that guess further tokens. Experts are laid out as transformers saves the family's.
std::vector<ViewTensor> model_tensors(const ModelWeights& like, std::span<const LazyModule> modules,
                                      bool tied, std::optional<DType> type);

/// The constants that transformers saves beside those tensors.
std::vector<IntegerVector> model_integers(const ModelWeights& like);

/// config.json, generation_config.json and a vision model's processor files, each atomically.
/// `extra_end_tokens` are added to those that end a generation. The sampling defaults of
/// `adapter`, which may be empty, win over the model's.
void write_model_configs(const ModelWeights& like, bool tied, DType type,
                         std::span<const std::int32_t> extra_end_tokens, const Path& adapter,
                         const Path& folder);

}  // namespace graft
