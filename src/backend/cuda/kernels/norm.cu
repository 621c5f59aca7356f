// A small team for each token and group. Its later sweeps over the row find it in the cache.

#include "backend/cuda/kernels/values.h"

namespace graft::cuda {
namespace {

struct Group {
  Index token;
  Index number;
  Index width;

  /// Past the last token it has no columns.
  __device__ Group(const Matrix& m, Index group_width)
      : token(team_item() / (m.cols / group_width)),
        number(team_item() % (m.cols / group_width)),
        width(token < m.rows ? group_width : 0) {}

  __device__ Row of(const Matrix& m) const { return group_of(m, token, number, width); }
  __device__ Row of_weight(const Matrix& m) const {
    return group_of(m, 0, m.cols == width ? 0 : number, width);
  }

  /// The mean of `term(i)` over the terms that `terms_at(column)` gives for each run.
  template <class TermsAt>
  __device__ float mean(const TermsAt& terms_at) const {
    float sum = 0;
    for_team_columns(width, kRun, [&](Index col) {
      const Run terms = terms_at(col);
      for_run([&](int i) { sum += col + i < width ? terms[i] : 0.0F; });
    });
    return team_sum(sum) / static_cast<float>(width);
  }
};

}  // namespace

GRAFT_KERNEL(norm) {
  const Group group(job.x, job.width());
  const Row x = group.of(job.x);
  const float mean = job.centered ? group.mean([&](Index col) { return x.run(col); }) : 0;
  const float variance = group.mean([&](Index col) {
    const Run run = x.run(col);
    return make_run([&](int i) { return (run[i] - mean) * (run[i] - mean); });
  });
  if (group.width == 0) return;
  const float inverse = 1 / sqrtf(variance + job.epsilon);
  if (job.inverse_deviation && thread() == 0) {
    store(job.inverse_deviation, group.token, group.number, inverse);
  }
  for_team_columns(group.width, kRun, [&](Index col) {
    Run run = x.run(col);
    for_run([&](int i) { run[i] = (run[i] - mean) * inverse; });
    if (job.normalized) group.of(job.normalized).set_run(col, run);
    const Run weight = group.of_weight(job.weight).run(col);
    const Run bias = job.bias ? group.of_weight(job.bias).run(col) : Run{};
    for_run([&](int i) { run[i] = fmaf(run[i], job.offset + weight[i], bias[i]); });
    group.of(job.y).set_run(col, run, job.accumulate);
  });
}

// The input's gradient alone.
GRAFT_KERNEL(norm_backward) {
  const Group group(job.dy, job.width());
  const Row normalized = group.of(job.normalized);
  const auto dnormalized = [&](Index col) {
    const Run dy = group.of(job.dy).run(col);
    const Run weight = group.of_weight(job.weight).run(col);
    return make_run([&](int i) { return dy[i] * (job.offset + weight[i]); });
  };
  const float along_ones = job.centered ? group.mean(dnormalized) : 0;
  const float along_x = group.mean([&](Index col) {
    const Run gradient = dnormalized(col);
    const Run x = normalized.run(col);
    return make_run([&](int i) { return gradient[i] * x[i]; });
  });
  if (group.width == 0) return;
  const float inverse = load(job.inverse_deviation, group.token, group.number);
  for_team_columns(group.width, kRun, [&](Index col) {
    const Run gradient = dnormalized(col);
    const Run x = normalized.run(col);
    const Run dx =
        make_run([&](int i) { return inverse * fmaf(-along_x, x[i], gradient[i] - along_ones); });
    group.of(job.dx).set_run(col, dx, job.accumulate);
  });
}

}  // namespace graft::cuda
