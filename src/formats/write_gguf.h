#pragma once

#include <span>

#include "formats/tensor_writer.h"
#include "graft/gguf.h"

namespace graft {

/// Writes the whole of one GGUF file of version 3, with the tensors in the order given. Keys that
/// describe another file's layout, such as its shards, are left out. The caller commits `file`.
void write_gguf(const GgufMetadata& metadata, std::span<const OutputTensor> tensors,
                TensorWriter& writer, AtomicFile& file);

/// The size of that file.
Index gguf_file_bytes(const GgufMetadata& metadata, std::span<const OutputTensor> tensors);

}  // namespace graft
