#pragma once

#include <mutex>

#include "backend/cuda/blas.h"
#include "backend/cuda/graphs.h"
#include "backend/cuda/launch.h"
#include "backend/cuda/plain_bytes.h"
#include "backend/cuda/tables.h"

namespace graft::cuda {

/// The CUDA stream that operations run on. Commands are written down, and handed over a few dozen
/// at a time, or a whole step at once if it may be a graph. One thread adds commands; any may do
/// the rest.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  explicit Queue(const Gpu& gpu);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  Context& context() const { return *context_; }

  /// A grid of no blocks does nothing.
  template <class Argument>
  void launch(Kernel<Argument> kernel, const Grid& grid,
              const std::type_identity_t<Argument>& argument) {
    add_launch(kernel.id, grid, plain_bytes(argument));
  }

  /// False, with nothing done, if cuBLASLt does not take it.
  bool multiply(const BlasGemm& gemm);

  /// A copy on the device, until the next operation begins.
  template <class Value>
  std::span<const Value> stage(std::span<const Value> values) {
    if (values.empty()) return {};
    std::span<const std::byte> bytes = std::as_bytes(values);
    if constexpr (std::is_class_v<Value>) {
      table_.resize(bytes.size());
      std::byte* next = table_.data();
      for (const Value& value : values) next = std::ranges::copy(plain_bytes(value), next).out;
      bytes = table_;
    }
    const std::scoped_lock lock(mutex_);
    return {reinterpret_cast<const Value*>(tables_.add(bytes)), values.size()};
  }

  /// These three go between operations. The first waits only if the tables have grown large.
  void begin_operation();
  void finish();
  /// See Backend::expect_repeat.
  void expect_repeat();

  /// Zeroed. Taking and freeing it are commands like any other, so neither waits.
  Buffer allocate(Index bytes);

  /// Makes `other` wait for the commands so far.
  void precede(CUstream other);
  /// Makes later commands wait.
  void await(CUevent event);
  /// Has `call` put work of its own after the commands so far.
  void append(FunctionRef<void(CUstream)> call);

 private:
  void add_launch(KernelId id, const Grid& grid, std::span<const std::byte> argument);
  void add(KernelId id, const Grid& grid, std::span<const std::byte> argument);
  void flush();
  void issue();

  std::shared_ptr<Context> context_;
  std::mutex mutex_;
  Owned<CUstream> stream_;
  Owned<CUevent> mark_;
  Blas blas_;
  Tables tables_;
  std::vector<std::byte> table_;
  Graphs graphs_;
  std::vector<std::byte> commands_;
  int command_count_ = 0;
  bool may_repeat_ = false;
};

}  // namespace graft::cuda
