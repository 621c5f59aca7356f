#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "families/model_spec.h"
#include "families/module.h"
#include "platform/file.h"
#include "weights/contents.h"

namespace graft {

class ThreadPool;
struct LazyModule;

/// The model that a folder's config.json or a GGUF file's metadata describes. Reads no weights.
ModelSpec read_model_spec(const Path& path);

/// A model's files, mapped in place and checked against its config. Copies share them.
class ModelWeights {
 public:
  /// Opens a Hugging Face folder or a GGUF file. Throws InputError for an unknown architecture, or
  /// a tensor that is missing or misshapen.
  static ModelWeights open(const Path& path, Reporter& reporter);
  /// From a folder's config alone: its tensors have the types and shapes of a usual release, and no
  /// bytes. A GGUF file is opened.
  static ModelWeights outline(const Path& path, Reporter& reporter);

  /// The folder, or the GGUF file's first shard.
  const Path& path() const { return path_; }
  const Architecture& architecture() const { return contents_.architecture; }
  /// The text model's `model_type`.
  const std::string& family() const { return architecture().family; }
  /// The `model_type` of the vision model around it, or empty.
  const std::string& wrapper() const { return architecture().wrapper; }
  /// It fits the tensors as they are stored. As in transformers, a head that the files hold with
  /// values of its own is not tied, whatever the config says.
  const ModelSpec& spec() const { return architecture().spec; }

  /// In the order of the forward pass: the embedding first, the head last, tied or not.
  std::span<const ModuleSpec> modules() const { return architecture().modules; }

  /// A tied head gives the embedding's weight.
  const ModuleTensors& tensors(ModuleId module) const { return contents_.tensors.at(module); }
  bool stores_head() const { return contents_.stores_head; }

  /// How many weights each type holds, and the type that holds most.
  std::map<DType, Index> type_counts() const;
  DType main_type() const;
  bool has_quantized_weights() const;
  /// The main type, or BF16 for a quantised model.
  DType float_type() const;
  /// The size of the tensors in use, a tied weight counted once.
  Index weight_bytes() const;
  /// The size of those that lie in memory of their own, having been put in another form.
  Index copied_bytes() const { return contents_.copied_bytes; }
  Index parameter_count() const;

  /// Tensors in the files that the model does not use.
  const std::vector<std::string>& unread() const { return contents_.unread; }

  /// A quick hash of the config's meaning and a sample of each tensor, to tell models apart.
  std::uint64_t fingerprint() const;

  /// For a GGUF file, a config.json that describes the same model.
  const Config& config() const { return contents_.config; }
  /// Only for a folder.
  const Safetensors& files() const;
  /// Null for a folder.
  const Gguf* gguf() const { return contents_.gguf.get(); }
  /// What has been read of the files leaves this process's memory, until it is read again.
  void release_files() const;
  /// Throws Error, naming the file, if one has been written to since it was opened. Call it after
  /// computing with the weights and before the result is used. It costs one `fstat` for each file.
  void check_unchanged() const;

  // The same model in another form (variants.cc). What does not change stays in the files.

  /// With the blocks' linear layers quantised, where they are not yet.
  ModelWeights quantized(DType type, ThreadPool& pool, Reporter& reporter) const;
  /// With each value that GGUF's converter computes rounded as it rounds it.
  ModelWeights as_converted(Reporter& reporter) const;
  /// With the spec that fits transformers' form of the tensors, for a reader of `lazy_module`.
  ModelWeights with_model_spec() const;
  /// With an embedding and a head of any number of rows, which `storage` keeps alive. A tied head
  /// stays tied, and `head` is then ignored.
  ModelWeights with_vocabulary(const StoredTensor& embedding, const StoredTensor& head,
                               std::shared_ptr<const void> storage) const;

 private:
  friend std::string model_identity(const ModelWeights& model);

  struct KnownIdentity {
    std::once_flag once;
    std::string text;
  };

  ModelWeights(Path path, ModelContents contents);

  std::vector<const StoredTensor*> distinct_tensors() const;

  Path path_;
  ModelContents contents_;
  std::shared_ptr<KnownIdentity> identity_ = std::make_shared<KnownIdentity>();
};

/// Whether two tensors hold the same numbers, whatever their types.
bool same_values(const StoredTensor& left, const StoredTensor& right);

/// Writes `like`'s model with other weights, one entry per module, as a Hugging Face folder:
/// model.safetensors in `type`, config.json and generation_config.json, each atomically. A tied
/// head's entry is ignored. `extra_end_tokens` are added to those that end a generation.
void write_model(const ModelWeights& like, std::span<const LazyModule> modules, DType type,
                 std::span<const std::int32_t> extra_end_tokens, const Path& folder);

}  // namespace graft
