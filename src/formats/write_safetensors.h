#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "formats/tensor_writer.h"

namespace graft {

struct IntegerVector {
  std::string name;
  std::vector<std::int64_t> values;
};

/// Writes one file atomically. The same tensors, in any order, give the same bytes. Throws
/// InputError if a finite value is too large for its `file_type`.
void write_safetensors(const Path& file, std::span<const OutputTensor> tensors,
                       const std::map<std::string, std::string>& metadata = {{"format", "pt"}});

/// Writes model.safetensors or, if the tensors take more than `shard_bytes`, shards and their
/// index. A larger tensor gets a shard of its own. Each file is written atomically. The first
/// also holds `integers`.
void write_model_weights(const Path& folder, std::span<const OutputTensor> tensors,
                         Index shard_bytes, TensorWriter& writer,
                         std::span<const IntegerVector> integers = {});

/// Whether that function might write a file of this name.
bool is_weights_file(std::string_view name);

}  // namespace graft
