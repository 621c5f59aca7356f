#pragma once

#include <vector>

#include "backend/cuda/queue.h"
#include "tensor/arena.h"
#include "tensor/scales.h"

namespace graft::cuda {

/// What the operations are made of: launches, room for what passes between them, and the steps that
/// several have in common.
class Launcher {
 public:
  Launcher(std::shared_ptr<Queue> queue, DType compute)
      : queue_(std::move(queue)),
        compute_(compute),
        counts_(queue_->allocate(kCounts * sizeof(unsigned))) {}

  Queue& queue() const { return *queue_; }
  DType compute_type() const { return compute_; }
  Index multiprocessors() const { return queue_->context().multiprocessors(); }
  bool on_hopper() const { return queue_->context().on_hopper(); }

  /// Each operation starts with this. What the last one took or staged is then gone.
  void begin();

  template <class Argument>
  void launch(Kernel<Argument> kernel, const Grid& grid,
              const std::type_identity_t<Argument>& argument) {
    queue_->launch(kernel, grid, argument);
  }

  /// Unset memory, with rows at multiples of 16 bytes. It grows to what operations have needed, and
  /// then stays.
  Matrix take(DType type, Index rows, Index cols);
  /// In f32, at most a quarter of what free_memory keeps back.
  Index max_temporary_values() const {
    return std::min(Index{1} << 26, queue_->context().gpu().memory / 256);
  }
  Arena& workspace() { return workspace_; }
  /// Zeros on the device, by which a kernel's blocks find the last to finish. It leaves zeros.
  std::span<unsigned> counts() const {
    return {reinterpret_cast<unsigned*>(counts_.get()), kCounts};
  }

  /// The same, with whatever points to the host now pointing to a copy on the device.
  template <class Value>
  std::span<const Value> staged(std::span<const Value> values) {
    return queue_->stage(values);
  }
  std::span<const Span> staged(std::span<const Span> spans);
  Matrix staged(Matrix matrix);

  /// matrix_of(0), matrix_of(1) and so on, on the device.
  const Matrix* staged_matrices(Index count, FunctionRef<Matrix(Index)> matrix_of);

  /// Copy, with no lists of rows.
  void convert(const Matrix& from, const Matrix& to);
  /// The same for several matrices of one shape, which `to` gets one below the other.
  void convert(Index count, FunctionRef<Matrix(Index)> from, const Matrix& to);

  /// sums += the sum over the rows of from * times. If `sums` is narrower, each of the groups of
  /// that many columns adds to it.
  void add_column_sums(const Matrix& from, const Matrix& times, const Matrix& sums);
  void add_partials(const PartialSums& sums);
  /// How many rows one thread sums.
  static Index rows_per_partial(Index rows);

 private:
  static constexpr std::size_t kCounts = 1 << 14;

  std::shared_ptr<Queue> queue_;
  DType compute_;
  Buffer counts_;
  Arena workspace_;
  Index capacity_ = -1;
  std::vector<std::int32_t> pages_;
  std::vector<Span> spans_;
  std::vector<Matrix> matrices_;
  std::vector<Scales> scales_;
};

}  // namespace graft::cuda
