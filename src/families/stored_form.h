#pragma once

#include "tensor/matrix.h"

namespace graft {

/// How a file's form of a module differs from transformers'. Each step can be undone.
struct StoredForm {
  /// The weight's two axes are swapped.
  bool transposed = false;
  /// If not 0, the outputs are heads of this size, and in each the columns that RoPE pairs are
  /// neighbours, where transformers has them half a head apart. It applies to the bias too.
  Index paired_head = 0;
  /// Added to each of a norm's weights.
  float offset = 0;

  /// Where transformers' output `row` is stored.
  Index stored_row(Index row) const {
    if (paired_head == 0) return row;
    const Index within = row % paired_head;
    return row - within + 2 * (within % (paired_head / 2)) + within / (paired_head / 2);
  }

  /// The inverse.
  Index model_row(Index row) const {
    if (paired_head == 0) return row;
    const Index within = row % paired_head;
    return row - within + within / 2 + within % 2 * (paired_head / 2);
  }
};

}  // namespace graft
