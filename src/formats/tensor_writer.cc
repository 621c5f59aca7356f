#include "formats/tensor_writer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

/// A block of this many values stays in the second cache from decoding to encoding.
constexpr Index kBlockValues = 1 << 16;
/// More would only wait for the disk, and take memory.
constexpr int kMaxThreads = 128;

void refuse_overflow(std::span<const float> values, DType type) {
  if (type != DType::F16 && type != DType::BF16) return;
  // The least magnitudes that round to infinity.
  const float limit = type == DType::F16 ? 65520.0F : 0x1.ffp127F;
  for (const float value : values) {
    if (std::fabs(value) >= limit && std::isfinite(value)) {
      fail_input("it holds {}, which is too large for {}; write a wider type", value,
                 dtype_name(type));
    }
  }
}

void encode_block(const OutputTensor& tensor, Index first, Index count, std::vector<float>& values,
                  std::byte* to) {
  const LazyTensor& source = tensor.values;
  if (source.stored_row && source.type == tensor.file_type && !tensor.encode && !tensor.observe) {
    source.encode(first, count, tensor.file_type, to);
    return;
  }
  values.resize(count * source.cols());
  source.decode(first, values);
  try {
    refuse_overflow(values, tensor.file_type);
    if (tensor.encode) {
      tensor.encode(first, values, to);
    } else {
      encode_values(tensor.file_type, values, to);
    }
  } catch (const InputError& error) {
    fail_input("cannot write tensor '{:.200}': {}", tensor.name, error.what());
  }
  if (tensor.observe) tensor.observe(first, values, to);
}

}  // namespace

Index total_bytes(std::span<const OutputTensor> tensors) {
  Index bytes = 0;
  for (const OutputTensor& tensor : tensors) bytes += tensor.bytes();
  return bytes;
}

TensorWriter::TensorWriter(int threads, std::function<void(Index)> on_written)
    : pool_(std::min(threads, kMaxThreads)),
      on_written_(std::move(on_written)),
      decoded_(pool_.size()) {}

void TensorWriter::write(const OutputTensor& tensor, AtomicFile& file) {
  if (tensor.bytes() == 0) return;
  const Index rows = tensor.values.rows();
  const Index cols = tensor.values.cols();
  ensure(is_self_contained(tensor.file_type) && cols % block_values(tensor.file_type) == 0,
         "a tensor's rows to be whole blocks of its type in the file");
  const Index row_bytes = storage_bytes(tensor.file_type, cols);
  const Index block_rows = ceil_div(kBlockValues, cols);
  const Index batch_rows = block_rows * std::max(32, 4 * pool_.size());

  leaving_.clear();
  for (Index first = 0; first < rows || !leaving_.empty(); first += batch_rows) {
    const Index count = std::clamp<Index>(rows - first, 0, batch_rows);
    filling_.resize(count * row_bytes);
    pool_.run(1 + ceil_div(count, block_rows), [&](Index task, int worker) {
      if (task == 0) return file.write(leaving_);
      const Index start = (task - 1) * block_rows;
      encode_block(tensor, first + start, std::min(block_rows, count - start), decoded_[worker],
                   filling_.data() + start * row_bytes);
    });
    written_ += std::ssize(leaving_);
    std::swap(filling_, leaving_);
    if (on_written_) on_written_(written_);
  }
}

}  // namespace graft
