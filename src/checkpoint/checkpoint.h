#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "families/architecture.h"
#include "families/model_spec.h"
#include "families/module.h"
#include "formats/safetensors.h"
#include "graft/reporter.h"

namespace graft {

/// A module's tensors, in their stored shapes.
struct ModuleTensors {
  StoredTensor weight;
  std::optional<StoredTensor> bias;
};

/// The model that a folder's config.json describes. Reads no weights.
ModelSpec read_model_spec(const Path& folder);

/// A model's files, mapped in place and checked against its config.
class Checkpoint {
 public:
  /// Throws InputError for an unknown architecture, or a tensor that is missing or misshapen.
  static Checkpoint open(const Path& folder, Reporter& reporter);

  const Path& folder() const { return folder_; }
  /// The text model's `model_type`.
  const std::string& family() const { return architecture_.family; }
  /// The `model_type` of the vision model around it, or empty.
  const std::string& wrapper() const { return architecture_.wrapper; }
  /// As in transformers, a head that the files hold with values of its own is not tied, whatever
  /// the config says.
  const ModelSpec& spec() const { return architecture_.spec; }

  /// In the order of the forward pass: the embedding first, the head last, tied or not.
  std::span<const ModuleSpec> modules() const { return architecture_.modules; }

  /// A tied head gives the embedding's weight.
  const ModuleTensors& tensors(ModuleId module) const { return tensors_.at(module); }

  /// The type that holds most of the weights.
  DType float_type() const;
  /// The size of the tensors in use, a tied weight counted once.
  Index weight_bytes() const;
  Index parameter_count() const;

  /// Tensors in the files that the model does not use.
  const std::vector<std::string>& unread() const { return unread_; }

  /// A quick hash of the config's meaning and a sample of each tensor, to tell models apart.
  std::uint64_t fingerprint() const;

  const Config& config() const { return config_; }
  const Safetensors& files() const { return files_; }

 private:
  Checkpoint(Path folder, Config config);

  void read_tensors(Reporter& reporter);
  std::vector<const StoredTensor*> distinct_tensors() const;

  Path folder_;
  Config config_;
  Architecture architecture_;
  Safetensors files_;
  std::vector<ModuleTensors> tensors_;
  std::vector<std::string> unread_;
};

/// Whether two tensors hold the same numbers, whatever their types.
bool same_values(const StoredTensor& left, const StoredTensor& right);

/// Writes `like`'s model with other weights, one entry per module, as a Hugging Face folder:
/// model.safetensors in `type`, config.json and generation_config.json, each atomically. A tied
/// head's entry is ignored. `extra_end_tokens` are added to those that end a generation.
void write_checkpoint(const Checkpoint& like, std::span<const ModuleTensors> modules, DType type,
                      std::span<const std::int32_t> extra_end_tokens, const Path& folder);

}  // namespace graft
