#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "families/config.h"
#include "formats/safetensors.h"

namespace graft {

/// Takes the tensor whose name is a weight's followed by `suffix`, if there is one.
using TakeCompanion = FunctionRef<std::optional<RawTensor>(std::string_view suffix)>;

/// An E4M3 matrix, all of whose values are multiplied by the one in `scale`.
StoredTensor fp8_with_one_scale(const RawTensor& matrix, const RawTensor& scale);

/// How a Hugging Face folder stores those of its weights that are quantised.
class QuantizedWeights {
 public:
  /// Reads `quantization_config`. Throws InputError, with its name, for a scheme other than
  /// block-scaled FP8, MXFP4 and bitsandbytes' NF4.
  explicit QuantizedWeights(const Config& config);

  /// Nothing if none is quantised.
  std::optional<DType> type() const { return type_; }

  /// Joins `weight` with the tensors that hold its scales, in place. Nothing if it is not
  /// quantised. Throws InputError if they do not fit together.
  std::optional<StoredTensor> read(const RawTensor& weight, TakeCompanion take) const;

  /// The same for a tensor that holds a matrix for each expert: those matrices, or none.
  std::vector<StoredTensor> read_experts(const RawTensor& weight, TakeCompanion take) const;

  /// Experts in MXFP4 have no tensor of their own name, but two with suffixes. Their matrices are
  /// [out, in] in every family. None if `take` finds no such tensor.
  std::vector<StoredTensor> read_packed_experts(TakeCompanion take) const;

 private:
  /// A matrix, or one for each expert.
  std::vector<StoredTensor> read_fp8(const RawTensor& weight, std::size_t axes,
                                     TakeCompanion take) const;

  std::optional<DType> type_;
  /// FP8's rows and columns for each scale. Empty if a tensor has one scale.
  std::vector<Index> tile_;
};

}  // namespace graft
