#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/safetensors.h"
#include "lora/peft_config.h"

namespace graft {

struct NamedTensor {
  /// As in the file.
  std::string name;
  StoredTensor tensor;
};

/// What an adapter's file holds for one module.
struct PeftModule {
  /// The module's name in the model that the adapter was trained on.
  std::string name;
  /// Both or neither.
  std::optional<NamedTensor> a, b;
  std::optional<NamedTensor> weight, bias;
  /// For a module in `modules_to_save`, the weight that it replaced.
  std::optional<NamedTensor> original_weight, original_bias;

  /// One of its tensors' names, for messages.
  const std::string& example() const;
};

/// A PEFT adapter as it lies on the disk, apart from any model.
struct PeftFolder {
  /// Throws InputError for files that are missing, malformed or use what is not implemented.
  static PeftFolder open(const Path& folder, Reporter& reporter);

  PeftConfig config;
  Safetensors file;
  /// By bare_name.
  std::map<std::string, PeftModule, std::less<>> modules;
  /// Tensors that are none of the above.
  std::vector<std::string> unread;
};

}  // namespace graft
