#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "tensor/stored_tensor.h"

namespace graft {

/// The tensors of one or more safetensors files, mapped in place. Views live as long as this does.
class Safetensors {
 public:
  /// Throws InputError for a file that is cut off or inconsistent.
  static Safetensors open_file(const Path& file);

  /// A folder's `model.safetensors`, or the shards that its index lists.
  static Safetensors open_model(const Path& folder);

  /// Every tensor's name, sorted, whatever its type.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const;

  /// Throws InputError if the tensor is missing or has a type that DType lacks. Such types are an
  /// error only here, since old checkpoints carry integer buffers that nothing reads.
  StoredTensor get(const std::string& name) const;

  const std::map<std::string, std::string>& metadata() const;
};

struct TensorToWrite {
  std::string name;
  StoredTensor tensor;
  /// The type in the file. Values are converted piece by piece, with no second copy.
  DType file_type = DType::F32;
};

/// Writes atomically. The same tensors give the same bytes.
void write_safetensors(const Path& file, std::span<const TensorToWrite> tensors,
                       const std::map<std::string, std::string>& metadata = {{"format", "pt"}});

}  // namespace graft
