// In decode, the delta rule runs token by token, with the memory in registers. A column of the
// memory needs no other column.

#include "backend/cuda/kernels/delta_token.h"

namespace graft::cuda {
namespace {

/// A key, a query or a column of the memory, shared by kDeltaLanes lanes. Each has up to `Share`
/// values.
template <int Share>
class Column {
 public:
  __device__ explicit Column(Index size) : size_(static_cast<int>(size)) {}

  template <class Value>
  __device__ Column(Index size, const Value& value) : Column(size) {
    for_values([&](int i, int place) { values_[i] = value(place); });
  }

  __device__ void write(float* first, Index stride) const {
    for_values([&](int i, int place) { first[place * stride] = values_[i]; });
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < Share; ++i) values_[i] *= factor;
  }

  __device__ void add(float factor, const Column& other) {
#pragma unroll
    for (int i = 0; i < Share; ++i) values_[i] = fmaf(factor, other.values_[i], values_[i]);
  }

  /// All lanes of the warp take part.
  __device__ float dot(const Column& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Share; ++i) sum = fmaf(values_[i], other.values_[i], sum);
    return warp_sum<kDeltaLanes>(sum);
  }

 private:
  template <class Body>
  __device__ void for_values(const Body& body) const {
#pragma unroll
    for (int i = 0; i < Share; ++i) {
      const int place = i * kDeltaLanes + lane() % kDeltaLanes;
      if (place < size_) body(i, place);
    }
  }

  int size_;
  std::array<float, Share> values_{};
};

template <int Share>
__device__ inline void step_column(const DeltaSteps& job) {
  const DeltaRule& op = job.op;
  const Span& span = op.spans[blockIdx.x];
  const Index head = blockIdx.y;
  const Index size = op.key_size;
  const Index values = op.value_size();
  const Index own = (Index{blockIdx.z} * kDeltaThreads + thread()) / kDeltaLanes;
  if (own - lane() / kDeltaLanes >= values) return;
  // Lanes beyond the last column go on, since their warp needs them.
  const bool is_real = own < values;
  const Index col = head * values + imin(own, values - 1);
  float* stored = floats(op.memory_of(span, head), 0, imin(own, values - 1));
  Column<Share> memory = span.past > 0 && is_real
                             ? Column<Share>(size, [&](int i) { return stored[i * values]; })
                             : Column<Share>(size);
  for (Index row = span.begin; row < span.begin + span.length; ++row) {
    const auto read = [&](const Matrix& m) {
      const float* first = floats(m, row, op.key_head(head) * size);
      return Column<Share>(size, [&](int i) { return first[i]; });
    };
    const Column<Share> key = read(job.k);
    memory.scale(*floats(job.kept, row, head));
    const float error = load(op.v, row, col) - memory.dot(key);
    memory.add(*floats(job.strength, row, head) * error, key);
    const float out = memory.dot(read(job.q));
    if (is_real && lane() % kDeltaLanes == 0) store(op.out, row, col, out);
  }
  if (is_real) memory.write(stored, values);
}

}  // namespace

// A team for each token and key head.
GRAFT_KERNEL(delta_step_inputs) {
  const DeltaRule& op = job.op;
  const Index row = team_item() / op.num_k_heads();
  const Index key_head = team_item() % op.num_k_heads();
  if (row >= op.q.rows) return;
  const auto normalize = [&](const Matrix& from, const Matrix& to, float scale) {
    const Row x = group_of(from, row, key_head, op.key_size);
    const float factor = scale * inverse_length(team_dot(x, x));
    for_team_columns(x.count, 1,
                     [&](Index i) { group_of(to, row, key_head, x.count).set(i, factor * x[i]); });
  };
  normalize(op.q, job.q, query_scale(op));
  normalize(op.k, job.k, 1);
  const Index each = op.heads() / op.num_k_heads();
  for_team_columns(each, 1, [&](Index i) {
    const Index head = key_head * each + i;
    store(job.kept, row, head, expf(log_kept(op, row, head)));
    store(job.strength, row, head, strength_of(op, row, head));
  });
}

// blockIdx.x is the span, and blockIdx.y the head.
GRAFT_KERNEL_WITH(delta_steps_128, kDeltaThreads, 4) {
  step_column<DeltaLayout::kTunedSize / kDeltaLanes>(job);
}
GRAFT_KERNEL_WITH(delta_steps_any, kDeltaThreads, 2) {
  step_column<kLargestDeltaHead / kDeltaLanes>(job);
}

}  // namespace graft::cuda
