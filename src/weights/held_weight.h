#pragma once

#include <optional>
#include <vector>

#include "base/range.h"
#include "graft/options.h"
#include "tensor/quantize.h"
#include "weights/model_weights.h"

// A weight as it will be held in memory, which under --quantize is not as it is stored. Nothing is
// read until its rows are taken, so a rank quantises only those that it keeps.
namespace graft {

struct HeldMatrix {
  /// Rows that are taken from a multiple of this, and up to one, are those of the whole matrix.
  static constexpr Index kAlignedRows = 64;

  StoredTensor source;
  /// It is made from the source's transpose.
  bool turned = false;
  /// Of the source, once that is turned.
  Range rows;
  DType type = DType::F32;

  Index cols() const { return turned ? source.row_count() : source.row_length(); }
  bool is_as_stored() const { return type == source.type && !turned; }

  /// Some of its rows, in place if it is as stored. Throws InputError as `quantize` does.
  QuantizedTensor take(Range wanted, ThreadPool& pool) const;
};

struct HeldWeight {
  /// As ModuleTensors::weights() has them.
  std::vector<HeldMatrix> parts;
  /// As in StoredForm.
  bool transposed = false;
  /// If quantising was asked for and it had floats: the type that they end in.
  std::optional<DType> result;
};

std::optional<DType> quantized_type(Quantize choice);

HeldWeight hold_weight(const ModelSpec& spec, const ModuleSpec& module,
                       const ModuleTensors& tensors, std::optional<DType> quantized);

/// Whether --quantize, and the releases that are quantised, leave it as floats.
bool stays_float(const ModuleSpec& module);

/// Warns if quantising to `type` does nothing, or leaves some weights in other types.
void warn_of_quantizing(const ModelWeights& model, DType type, Reporter& reporter);

/// Runs `work`, and adds the module's name to an InputError.
void naming_module(const ModelWeights& model, ModuleId id, FunctionRef<void()> work);

}  // namespace graft
