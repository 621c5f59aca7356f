#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "formats/lazy_tensor.h"
#include "platform/file.h"

namespace graft {

/// A tensor on its way into a file.
struct OutputTensor {
  std::string name;
  LazyTensor values;
  DType file_type = DType::F32;
  /// If set, it encodes each block of rows in place of `encode_values`, on any thread.
  std::function<void(Index first, std::span<const float> values, std::byte* to)> encode;
  /// If set, it is shown each block of rows beside its encoding, on any thread.
  std::function<void(Index first, std::span<const float> values, const std::byte* encoded)> observe;

  Index bytes() const { return storage_bytes(file_type, element_count(values.shape)); }
};

Index total_bytes(std::span<const OutputTensor> tensors);

/// Encodes tensors in blocks of rows on many threads, in memory that does not grow with them.
class TensorWriter {
 public:
  /// `on_written` gets the bytes written so far, on the caller's thread. It may throw to stop.
  explicit TensorWriter(int threads = 1, std::function<void(Index bytes)> on_written = {});

  /// Stored rows of the file's type keep their bytes. Throws InputError for a value that the type
  /// cannot hold.
  void write(const OutputTensor& tensor, AtomicFile& file);

 private:
  ThreadPool pool_;
  std::function<void(Index)> on_written_;
  Index written_ = 0;
  /// One for each worker.
  std::vector<std::vector<float>> decoded_;
  /// One is filled while the other goes to the file.
  std::vector<std::byte> filling_;
  std::vector<std::byte> leaving_;
};

}  // namespace graft
