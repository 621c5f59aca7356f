#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "families/saved_layout.h"
#include "formats/write_safetensors.h"
#include "weights/contents.h"
#include "weights/quantized_weights.h"

namespace graft {

/// A folder holds a table of n-grams in shards, beside these constants of its hashes.
std::vector<IntegerVector> ngram_constants(const ModuleSpec& table, const ModelSpec& spec);

/// Hands out each of a folder's tensors once, in place, under whatever name it was saved. Each
/// `take` throws InputError for a tensor that is missing or misshapen.
class TensorFinder {
 public:
  /// The arguments must outlive it.
  TensorFinder(const Safetensors& files, const QuantizedWeights& quantized, const Path& folder);

  bool has(const std::string& name) const { return remaining_.contains(tensor_key(name)); }

  StoredTensor take_floats(const std::string& name, const Shape& shape);

  /// The weight of `module`, which may have been saved under another's `name`.
  ModuleTensors take_weight(const std::string& name, const ModuleSpec& module);

  /// The weights of a module of experts, in any layout. Gates that are `interleaved` with their up
  /// columns have no tensors of their own.
  ModuleTensors take_experts(const ModuleSpec& module, bool interleaved);

  /// The table, whole or with a part for each shard. Throws InputError if the folder holds
  /// constants that are not the spec's.
  ModuleTensors take_ngram_table(const ModuleSpec& table, const ModelSpec& spec);

  /// Sorted.
  std::vector<std::string> remaining() const;

 private:
  RawTensor take(const std::string& name);
  void check_shape(const std::string& name, const Shape& actual, const Shape& expected) const;
  std::optional<RawTensor> take_if_present(const std::string& name);
  ModuleTensors take_fused(const std::string& name, const ModuleSpec& module);
  std::vector<StoredTensor> take_one_by_one(const ModuleSpec& module, ExpertLayout layout);

  const Safetensors& files_;
  const QuantizedWeights& quantized_;
  const Path& folder_;
  /// Stored names, by their `tensor_key`.
  std::unordered_map<std::string, std::string> remaining_;
};

}  // namespace graft
