#pragma once

#include "backend/backend.h"
#include "backend/checks.h"
#include "backend/precision.h"
#include "backend/profile.h"
#include "backend/workspace.h"
#include "ops/batch.h"
#include "ops/peers.h"
#include "ops/tape.h"
#include "tensor/arena.h"

namespace graft {

/// Where a value's gradient goes. It gets its memory when the backward pass first writes it.
struct Gradient {
  /// Absent until then, but with its type and shape.
  Matrix matrix;
  /// Set if this is a part of another gradient, which begins at that column and row.
  Gradient* whole = nullptr;
  Index first_col = 0;
  Index first_row = 0;
};

/// An activation, [tokens, width]. Each has one reader, so its gradient has one writer.
struct Value {
  Matrix data;
  /// Null if nothing that led to this value trains.
  Gradient* gradient = nullptr;
  /// Set if `data` is not saved, since running this again is cheap.
  const Activation* recipe = nullptr;
};

/// An activation that lasts the whole pass and has many readers, each of which adds to its
/// gradient. The residual stream is one, in f32, and sublayers add to it in place.
struct Residual {
  Matrix data;
  /// f32.
  Matrix gradient;
  /// Whether anything that led here trains.
  bool needs_gradient = false;
};

class Pass;

/// Looks at a training pass from outside. Every row is then computed to the last block's end.
class PassObserver {
 public:
  virtual ~PassObserver() = default;

  /// A rank's `partial` sum is about to be all-reduced and added to `residual`.
  virtual void on_partial_sum(Pass& pass, const Matrix& partial, const Matrix& residual) = 0;
  virtual void on_hidden_states(Pass& pass, const Matrix& hidden) = 0;
};

/// What operations need to run on one batch.
///
/// Without a backend nothing is computed, and only the arenas' peaks tell that it ran. That is how
/// memory is planned: by the same code that later uses it.
class Pass {
 public:
  Pass(Backend* backend, DType compute_type, const Batch& tokens, Arena& saved_values,
       Arena& scratch_values, Tape& steps)
      : batch(tokens),
        compute(compute_type),
        saved(saved_values),
        scratch(scratch_values),
        tape(steps),
        backend_(backend) {}

  template <class Op>
  void run(const Op& op) {
    if constexpr (requires { workspace_bytes(op); })
      workspace = std::max(workspace, workspace_bytes(op));
    if (backend_ == nullptr) return;
    check(op, compute);
    run_profiled(*backend_, op);
  }
  void run(const Gemm& gemm) { run(Matmul{{&gemm, 1}}); }

  bool computes() const { return backend_ != nullptr; }
  bool splits_tensors() const { return peers != nullptr && !peers->tensor.alone(); }
  bool splits_experts() const { return peers != nullptr && !peers->experts.alone(); }

  void upload(std::span<const float> from, const Matrix& to) {
    if (backend_ != nullptr) backend_->upload(from, to);
  }
  void download(const Matrix& from, std::span<float> to) {
    if (backend_ != nullptr) backend_->download(from, to);
  }

  /// Whether a module trains in this pass, itself or by the LoRA of any segment.
  bool trains(const Module& module) const {
    const auto adapts = [&](const Segment& segment) { return segment.lora_of(module).trains(); };
    return module.trains() || std::ranges::any_of(segments, adapts);
  }

  /// Memory that lasts until the backward pass, if there is one.
  Matrix take(DType type, Index rows, Index cols) {
    return (recording ? saved : scratch).take(type, rows, cols);
  }

  /// `data` as a value, with a place for its gradient if it `trains` and a backward pass follows.
  Value value(const Matrix& data, bool trains) {
    if (!recording || !trains) return {data};
    return {data, tape.keep(Gradient{Matrix::dense(nullptr, data.type, data.rows, data.cols)})};
  }

  /// The memory that the reader of `value` must fill with its gradient. Absent if none is wanted.
  Matrix gradient_for(const Value& value) {
    return value.gradient != nullptr ? memory_of(*value.gradient) : Matrix{};
  }

  /// The same for an operation that writes the gradient whether it is wanted or not.
  Matrix gradient_or_spare(const Value& value) {
    if (value.gradient != nullptr) return memory_of(*value.gradient);
    return scratch.take(value.data.type, value.data.rows, value.data.cols);
  }

  /// `matrix` in the compute type: itself, or a copy in scratch memory.
  Matrix in_compute_type(const Matrix& matrix) {
    if (matrix.type == compute) return matrix;
    const Matrix copy = scratch.take(compute, matrix.rows, matrix.cols);
    run(Copy{.from = matrix, .to = copy});
    return copy;
  }

  /// A value's data, during the backward pass.
  Matrix recall(const Value& value) {
    if (value.recipe == nullptr) return value.data;
    Activation again = *value.recipe;
    again.y = scratch.take(compute, value.data.rows, value.data.cols);
    run(again);
    return again.y;
  }

  const Batch& batch;
  const DType compute;
  /// Holds what the backward pass needs.
  Arena& saved;
  /// Holds everything else, gradients included.
  Arena& scratch;
  Tape& tape;
  /// The batch's, unless an operation runs on a part of its rows.
  std::span<const Segment> segments = batch.segments;
  bool recording = false;
  /// For the backward pass: the loss's gradient at each output's log-probability.
  std::span<const float> dlogprobs;
  PassObserver* observer = nullptr;
  LowPrecision low_precision;
  Index vocabulary_slice = kCpuCaps.vocabulary_slice;
  /// The most that one operation has needed so far, if on a GPU.
  Index workspace = 0;
  /// Null is a rank that is alone.
  Peers* peers = nullptr;

 private:
  Matrix memory_of(Gradient& gradient) {
    Matrix& matrix = gradient.matrix;
    if (gradient.whole != nullptr) {
      matrix = memory_of(*gradient.whole)
                   .col_range(gradient.first_col, matrix.cols)
                   .row_range(gradient.first_row, matrix.rows);
    } else if (!matrix) {
      matrix = scratch.take(matrix.type, matrix.rows, matrix.cols);
    }
    return matrix;
  }

  Backend* backend_;
};

/// Bounds a sublayer: its scratch memory is given back when it ends, forward and backward.
class SublayerScope {
 public:
  explicit SublayerScope(Pass& pass) : forward_(pass.scratch) {
    if (!pass.recording) return;
    pass.tape.record([mark = pass.scratch.mark()](Pass& back) { back.scratch.rewind(mark); });
  }

 private:
  ArenaScope forward_;
};

}  // namespace graft
