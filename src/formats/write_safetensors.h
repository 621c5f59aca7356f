#pragma once

#include <span>

#include "formats/tensor_writer.h"

namespace graft {

/// Writes model.safetensors or, if the tensors take more than `shard_bytes`, shards and their
/// index. A larger tensor gets a shard of its own. Each file is written atomically.
void write_model_weights(const Path& folder, std::span<const OutputTensor> tensors,
                         Index shard_bytes, TensorWriter& writer);

/// Whether that function might write a file of this name.
bool is_weights_file(std::string_view name);

}  // namespace graft
