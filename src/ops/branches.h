#pragma once

// Sequences that branch off others in a micro-batch. All but the mixers see each token once. A
// mixer needs a span's whole sequence, so it gathers those of a few spans at a time, in scratch
// memory, and does so again in the backward pass.

#include "base/function_ref.h"
#include "ops/pass.h"

namespace graft {

/// Neighbouring spans, whose whole sequences have no more tokens than the pass.
struct Branches {
  /// Their own rows in the pass.
  Range rows;
  /// For attention: counted from the first of those rows, with keys in the gathered rows.
  std::span<const Span> spans;
  /// The gathered rows, as spans without a past.
  std::span<const Span> sequences;
  /// Where each gathered row comes from.
  Indices sources;

  Matrix own(const Matrix& x) const { return x.row_range(rows.first, rows.count); }
  Matrix take(Pass& pass, Index cols) const {
    return pass.scratch.take(pass.compute, std::ssize(sources), cols);
  }
  Matrix gather(Pass& pass, const Matrix& x) const;

  /// Copies each span's own rows of a gathered result to the pass's.
  void keep_own(Pass& pass, const Matrix& gathered, const Matrix& to) const;
  /// Its gradient: that of the own rows, and zero for each past.
  Matrix spread_own(Pass& pass, const Matrix& gradient) const;
};

/// The scratch memory that `body` takes is given back after each.
void for_branches(Pass& pass, FunctionRef<void(const Branches&)> body);

/// The gradient of a value that is gathered, summed in f32 over all who gather it.
class GatheredGradient {
 public:
  GatheredGradient() = default;
  /// `gradient` may be absent.
  GatheredGradient(Pass& pass, const Matrix& gradient);

  void add(Pass& pass, const Branches& branches, const Matrix& gathered) const;
  void finish(Pass& pass) const;

 private:
  Matrix gradient_;
  Matrix sums_;
};

}  // namespace graft
