#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/hash.h"
#include "base/json_fwd.h"
#include "graft/lora.h"
#include "tensor/stored_tensor.h"
#include "tokenizer/text_assets.h"

namespace graft::fabric {

inline constexpr std::size_t kMaxTensors = 200'000;
inline constexpr Index kMaxImageBytes = Index{1} << 40;
inline constexpr Index kTensorAlignment = 64;

struct ManifestTensor {
  /// As in PEFT's file.
  std::string name;
  std::string module;
  /// Nothing for a tensor that is saved whole.
  std::optional<LoraAbKind> kind;
  DType type = DType::F32;
  Shape shape;
  Index offset = 0;
  Checksum checksum{};

  Index bytes() const { return storage_bytes(type, element_count(shape)); }
};

/// What goes with an adapter's tensors.
struct AdapterTexts {
  /// adapter_config.json.
  std::string config;
  TemplateSet templates;
  /// Its graft.json, or empty.
  std::string usage;
  /// From `token_claims`, or empty.
  std::string tokens;
};

/// All that there is to know of an adapter but its values, apart from any model. docs/fabric.md has
/// the format.
struct Manifest {
  AdapterTexts texts;
  /// In the order in which they lie, each at the next multiple of kTensorAlignment.
  std::vector<ManifestTensor> tensors;
  Index bytes = 0;

  /// Throws TransferError unless it is whole, within the limits, and true to itself and its hash.
  static Manifest parse(const Json& json);
  /// The same, but for the hash.
  static Manifest parse_unverified(const Json& json);
  Json to_json() const;

  Digest content_hash() const;
};

}  // namespace graft::fabric
