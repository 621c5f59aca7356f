#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "adapters/adapter.h"
#include "adapters/peft_config.h"
#include "base/function_ref.h"
#include "formats/tensor_writer.h"

namespace graft {

struct NamedTensor {
  /// As in the file.
  std::string name;
  StoredTensor tensor;
};

/// What an adapter's file holds for one module.
struct PeftModule {
  /// The module's name in the model that the adapter was trained on. A tensor that is no module's
  /// `weight` or `bias`, such as fused experts, is a module of its own.
  std::string name;
  /// Both or neither.
  std::optional<NamedTensor> a, b;
  std::optional<NamedTensor> weight, bias;
  /// For a module in `modules_to_save`, the weight that it replaced.
  std::optional<NamedTensor> original_weight, original_bias;
  /// The rows of its `trainable_token_indices`.
  std::optional<NamedTensor> token_rows;

  std::vector<const NamedTensor*> tensors() const;
  /// One of its tensors' names, for messages.
  const std::string& example() const;
};

/// A module's bare_name, as transformers 5 spells what transformers 4 spelled otherwise.
std::string module_key(std::string_view name);

/// A PEFT adapter as it lies on the disk, apart from any model.
struct PeftFolder {
  /// Throws InputError for files that are missing, malformed or use what is not implemented.
  static PeftFolder open(const Path& folder, Reporter& reporter);

  /// The same for an adapter that is in no file. `tensor` gives each of `names`.
  static PeftFolder of(PeftConfig config, std::string source, std::span<const std::string> names,
                       FunctionRef<StoredTensor(std::size_t)> tensor,
                       std::shared_ptr<const void> storage);

  /// Throws InputError if any tensor is `unread`.
  void refuse_unread() const;

  struct Settings {
    /// The module's short name.
    std::string target;
    Index rank = 0;
    double alpha = 0;
  };

  /// For a module that has a pair. Nothing if the config does not target it.
  std::optional<Settings> settings(const PeftModule& module) const;

  /// The name in the model that the adapter was trained on of a module in its body, by module_key.
  std::string trained_name(std::string_view key) const;

  PeftConfig config;
  /// What messages call the tensors' place.
  std::string source;
  /// Keeps their bytes alive.
  std::shared_ptr<const void> storage;
  /// By module_key.
  std::map<std::string, PeftModule, std::less<>> modules;
  /// Tensors that are none of the above.
  std::vector<std::string> unread;
  /// What the body's modules began with.
  std::string prefix;
  /// It has names that module_key changes.
  bool has_old_names = false;
};

/// `read_adapter` for what is open already.
AdapterData resolve_adapter(const PeftFolder& peft, const ModelWeights& model, Reporter& reporter);

/// What `write_adapter` writes. The tensors are views of the adapter's.
struct PeftContents {
  std::string config;
  std::vector<OutputTensor> tensors;
};

PeftContents peft_contents(const AdapterData& adapter, const ModelWeights& model,
                           const std::string& base_name);

}  // namespace graft
