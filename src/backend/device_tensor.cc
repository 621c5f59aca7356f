#include "backend/device_tensor.h"

#include <utility>

#include "platform/arithmetic.h"
#include "tensor/scales.h"

namespace graft {
namespace {

struct Copies {
  std::vector<Buffer> buffers;
  Scales scales;
};

}  // namespace

DeviceTensor::DeviceTensor(Backend& backend, const StoredTensor& tensor) : matrix(tensor.matrix()) {
  const auto copies = std::make_shared<Copies>();
  holder = copies;
  const auto upload = [&](const std::byte* first, Index bytes) {
    return copies->buffers.emplace_back(backend.upload({first, static_cast<std::size_t>(bytes)}))
        .get();
  };
  matrix.data = upload(tensor.bytes.data(), std::ssize(tensor.bytes));
  if (tensor.scales == nullptr || matrix.size() == 0) return;

  Scales& scales = copies->scales = *tensor.scales;
  matrix.scales = &scales;
  if (scales.exponents != nullptr) {
    // Each expert is some rows of one tensor, and takes only its own.
    scales.exponents = upload(scales.exponents + std::exchange(scales.origin, 0) / kFp4Tile,
                              matrix.size() / kFp4Tile);
    return;
  }
  Stretches last(scales, matrix.offset + matrix.size() - 1, 1);
  last.next();
  Index factors = last.tile() + 1;
  if (scales.codes != nullptr) {
    constexpr Index kLevels = 256;
    scales.codes = upload(scales.codes, factors);
    scales.levels = upload(scales.levels, float_bytes(DType::F32, kLevels));
    factors = ceil_div(factors, scales.codes_per_factor);
  }
  scales.factors = upload(scales.factors, float_bytes(scales.type, factors));
}

}  // namespace graft
