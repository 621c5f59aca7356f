#include "adapters/factors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "adapters/adapter.h"
#include "base/units.h"
#include "platform/error.h"
#include "platform/machine.h"

namespace graft {
namespace {

Shape for_each_expert(const ModuleSpec& module, Shape shape) {
  if (module.kind == ModuleKind::Experts) shape.insert(shape.begin(), module.experts);
  return shape;
}

void read_value(const StoredTensor& tensor, Index place, float& value) {
  if (tensor.type == DType::F32) {
    std::memcpy(&value, tensor.bytes.data() + place * sizeof(float), sizeof(float));
  } else {
    decode_values(tensor.type, tensor.bytes.data() + storage_bytes(tensor.type, place),
                  {&value, 1});
  }
}

}  // namespace

Shape shape_of_a(const ModuleSpec& module, Index rank) {
  return for_each_expert(module, {rank, module.in});
}

Shape shape_of_b(const ModuleSpec& module, Index rank) {
  return for_each_expert(module, {module.out, rank});
}

StoredTensor reshaped(StoredTensor tensor, Shape shape) {
  ensure(element_count(shape) == element_count(tensor.shape), "a new shape to be of the same size");
  tensor.shape = std::move(shape);
  return tensor;
}

LazyTensor permuted(const StoredTensor& tensor, std::array<std::size_t, 3> axes, Shape shape) {
  const Shape& from = tensor.shape;
  ensure(
      from.size() == 3 && !is_quantized(tensor.type) && element_count(shape) == element_count(from),
      "a tensor to permute to have three axes of floats");
  const std::array<Index, 3> strides = {from[1] * from[2], from[2], 1};
  const std::array<Index, 3> steps = {strides.at(axes[0]), strides.at(axes[1]),
                                      strides.at(axes[2])};
  const Index middle = from[axes[1]];
  const Index inner = from[axes[2]];
  const Index cols = shape.back();
  ensure(cols % inner == 0, "a permuted tensor's rows to hold whole runs of its last axis");
  const auto decode = [=](Index first, std::span<float> values) {
    for (Index done = 0; done < std::ssize(values); done += inner) {
      const Index run = (first * cols + done) / inner;
      const Index start = run / middle * steps[0] + run % middle * steps[1];
      for (Index i = 0; i < inner; ++i) read_value(tensor, start + i * steps[2], values[done + i]);
    }
  };
  return {.type = tensor.type, .shape = std::move(shape), .decode = decode};
}

std::span<float> FactorStore::zeros(Index count) {
  constexpr Index kSmall = Index{1} << 24;
  if (const Index bytes = storage_bytes(DType::F32, count);
      bytes > kSmall && bytes > available_memory()) {
    fail_input("one of the adapter's factors takes {} of memory, and {} is free; use a lower rank",
               format_bytes(bytes), format_bytes(available_memory()));
  }
  return copies_.emplace_back(count);
}

StoredTensor FactorStore::keep(const LazyTensor& tensor) {
  const std::span<float> values = zeros(element_count(tensor.shape));
  tensor.decode(0, values);
  return StoredTensor::of(values, tensor.shape);
}

JoinedPair join_parts(std::span<const PairPart> parts, const ModuleSpec& module,
                      FactorStore& store) {
  // Each slot's first column, and then their number.
  std::vector<Index> starts;
  double scale = 0;
  for (const PairPart& part : parts) {
    starts.resize(std::max(starts.size(), part.slot + 2));
    starts[part.slot + 1] = std::max(starts[part.slot + 1], part.b.shape.back());
    if (std::abs(part.scale) > std::abs(scale)) scale = part.scale;
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const Index rank = starts.back();
  if (rank > kMaxLoraRank) {
    fail_input("the pairs for '{}' have a rank of {} together, beyond the limit of {}", module.name,
               rank, kMaxLoraRank);
  }

  const std::span<float> a = store.zeros(element_count(shape_of_a(module, rank)));
  const std::span<float> b = store.zeros(element_count(shape_of_b(module, rank)));
  for (const PairPart& part : parts) {
    const Index start = starts[part.slot];
    const Index own_rank = part.b.shape.back();
    part.a.decode_rows(0,
                       a.subspan((part.expert * rank + start) * module.in, own_rank * module.in));
    const auto factor = static_cast<float>(part.scale == scale ? 1 : part.scale / scale);
    for (Index row = 0; row < part.b.row_count(); ++row) {
      const Index output = part.expert * module.out + part.first + row;
      const std::span<float> values = b.subspan(output * rank + start, own_rank);
      part.b.decode_rows(row, values);
      for (float& value : values) value *= factor;
    }
  }
  return {StoredTensor::of(a, shape_of_a(module, rank)),
          StoredTensor::of(b, shape_of_b(module, rank)), scale};
}

}  // namespace graft
