#pragma once

#include "base/json_fwd.h"
#include "parallel/shard_layout.h"

// A rank's piece of a trained tensor says where in the whole it lies, so that anyone who has all
// ranks' pieces can put the tensor together.
namespace graft {

Json describe_piece(const TensorPiece& piece);

struct PlacedPiece {
  /// From `describe_piece`. Throws Json::exception.
  PlacedPiece(const Json& description, StoredTensor its_values);

  TensorCut cut;
  Index first = 0;
  StoredTensor values;
};

/// Rows are made as they are read, from `pieces`, which must outlive it. Throws InputError,
/// beginning with `source`, unless they fit the tensor and add up to it.
LazyTensor join_pieces(const TrainedTensor& tensor, std::span<const PlacedPiece> pieces,
                       const std::string& source);

}  // namespace graft
