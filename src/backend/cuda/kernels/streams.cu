#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {
namespace {

/// Half of what a residual stream takes of a sublayer's output.
__device__ inline float half_weight(const Matrix& logits, Index row, Index stream) {
  return sigmoid(load(logits, row, stream) / static_cast<float>(logits.cols));
}

constexpr auto kSmallestScore = static_cast<float>(GateValues::kSmallestScore);

/// How well one stream's query and key agree. Its team works it out.
struct Agreement {
  float scale;
  float score;
  float gate;

  __device__ Agreement(const Row& query, const Row& key)
      : scale(1 / sqrtf(static_cast<float>(query.count))), score(team_dot(query, key) * scale) {
    const float root = sqrtf(fabsf(score) < kSmallestScore ? kSmallestScore : fabsf(score));
    gate = score == 0 ? 0.5F : sigmoid(copysignf(root, score));
  }
};

}  // namespace

GRAFT_KERNEL(mix_streams) {
  const Place place = own_place(job.y.rows, job.y.cols);
  if (!place.inside) return;
  float sum = 0;
  for (Index col = place.col; col < job.x.cols; col += job.y.cols) {
    sum = fmaf(sigmoid(load(job.gates, place.row, col)), load(job.x, place.row, col), sum);
  }
  store(job.y, place.row, place.col, sum / static_cast<float>(job.streams()));
}

GRAFT_KERNEL(mix_streams_backward) {
  const auto [row, col, inside] = own_place(job.x.rows, job.x.cols);
  if (!inside) return;
  const float dy = load(job.dy, row, col % job.dy.cols) / static_cast<float>(job.streams());
  const float gate = sigmoid(load(job.gates, row, col));
  store(job.dgates, row, col, dy * load(job.x, row, col) * gate * (1 - gate));
  store(job.dx, row, col, dy * gate);
}

GRAFT_KERNEL(write_streams) {
  const auto [row, col, inside] = own_place(job.streams.rows, job.streams.cols);
  if (!inside) return;
  const float weight = 2 * half_weight(job.logits, row, col / job.x.cols);
  store(job.streams, row, col, weight * load(job.x, row, col % job.x.cols), true);
}

// A team for each token.
GRAFT_KERNEL(write_streams_backward) {
  const Index row = team_item();
  if (row >= job.x.rows) return;
  const Index width = job.x.cols;
  for (Index stream = 0; stream < job.logits.cols; ++stream) {
    const float half = half_weight(job.logits, row, stream);
    const float dweight = team_dot(group_of(job.dstreams, row, stream, width), row_of(job.x, row));
    if (thread() != 0) continue;
    store(job.dlogits, row, stream,
          dweight * 2 * half * (1 - half) / static_cast<float>(job.logits.cols));
  }
  for_team_columns(width, kRun, [&](Index col) {
    Run sums{};
    for (Index stream = 0; stream < job.logits.cols; ++stream) {
      const float weight = 2 * half_weight(job.logits, row, stream);
      const Run gradient = group_of(job.dstreams, row, stream, width).run(col);
      for_run([&](int i) { sums[i] = fmaf(weight, gradient[i], sums[i]); });
    }
    row_of(job.dx, row).set_run(col, sums);
  });
}

// A team for each token and stream.
GRAFT_KERNEL(gate_values) {
  const Index width = job.values.cols;
  const Index row = team_item() / (job.y.cols / width);
  const Index stream = team_item() % (job.y.cols / width);
  if (row >= job.y.rows) return;
  const auto own = [&](const Matrix& m) { return group_of(m, row, stream, width); };
  const Agreement agreement(own(job.queries), own(job.keys));
  for_team_columns(width, 1,
                   [&](Index i) { own(job.y).set(i, agreement.gate * load(job.values, row, i)); });
}

// A block for each token. Shared memory holds each stream's gate.
GRAFT_KERNEL(gate_values_backward) {
  const Index row = blockIdx.x;
  const Index width = job.values.cols;
  const Index streams = job.dy.cols / width;
  auto* gates = reinterpret_cast<float*>(shared_memory());
  for (Index stream = 0; stream < streams; ++stream) {
    const auto own = [&](const Matrix& m) { return group_of(m, row, stream, width); };
    const Agreement agreement(own(job.queries), own(job.keys));
    const float size = fabsf(agreement.score);
    const float droot =
        team_dot(own(job.dy), row_of(job.values, row)) * agreement.gate * (1 - agreement.gate);
    const float ddot = size < kSmallestScore ? 0 : droot * agreement.scale / (2 * sqrtf(size));
    for_team_columns(width, 1, [&](Index i) {
      own(job.dqueries).set(i, ddot * own(job.keys)[i]);
      own(job.dkeys).set(i, ddot * own(job.queries)[i]);
    });
    if (thread() == 0) gates[stream] = agreement.gate;
  }
  __syncthreads();
  for_team_columns(width, 1, [&](Index i) {
    float sum = 0;
    for (Index stream = 0; stream < streams; ++stream) {
      sum = fmaf(gates[stream], load(job.dy, row, stream * width + i), sum);
    }
    store(job.dvalues, row, i, sum);
  });
}

}  // namespace graft::cuda
