#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "families/architecture.h"
#include "families/stored_form.h"
#include "formats/gguf.h"
#include "formats/safetensors.h"
#include "graft/reporter.h"

namespace graft {

/// A module's tensors as they are stored, which may differ from transformers' by `form`. A norm's
/// offset is already taken off.
struct ModuleTensors {
  StoredTensor weight;
  std::optional<StoredTensor> bias;
  StoredForm form;
  /// The weight as matrices that each hold a run of its outputs: one or two for each expert,
  /// however they are stored, or two for a linear layer that its file splits. `weight` then has its
  /// whole shape and the first part's type, but no bytes.
  std::vector<StoredTensor> parts;
  /// The type in the file, if the weight had to be decoded from it.
  std::optional<DType> decoded_from;

  /// What holds the weight's bytes.
  std::span<const StoredTensor> weights() const {
    return parts.empty() ? std::span(&weight, 1) : std::span(parts);
  }
};

/// What reading a model's files gives, whatever their format.
struct ModelContents {
  Config config;
  Architecture architecture;
  /// One for each module. A tied head has the embedding's.
  std::vector<ModuleTensors> tensors;
  std::vector<std::string> unread;
  /// The files hold the head under its own name, tied or not.
  bool stores_head = false;
  /// One of the two is set.
  std::shared_ptr<const Safetensors> files;
  std::shared_ptr<const Gguf> gguf;
  /// Keeps alive the tensors that do not lie in the files.
  std::vector<std::shared_ptr<const void>> storage;
  /// The size of those that `keep` made.
  Index copied_bytes = 0;

  StoredTensor keep(std::vector<float> values, Shape shape);
};

Config read_folder_config(const Path& folder);
ModelContents read_folder(const Path& folder, Reporter& reporter);
ModelContents read_gguf(std::shared_ptr<const Gguf> file, Reporter& reporter);

}  // namespace graft
