#include "backend/cuda/kernels/functions.h"

namespace graft::cuda {
namespace {

/// One token's softmax after the last slice.
struct Softmax {
  __device__ Softmax(const Matrix& state, Index token)
      : max(load(state, token, SoftmaxState::kMax)),
        others(load(state, token, SoftmaxState::kOthers)),
        label_logit(load(state, token, SoftmaxState::kLabelLogit)),
        total(others + expf(label_logit - max)) {}

  float max;
  float others;
  float label_logit;
  float total;
};

}  // namespace

// A team for each token.
GRAFT_KERNEL(fold_logits) {
  const Index token = team_item();
  if (token >= job.logits.rows) return;
  const bool starts = job.first_id == 0;
  const float old_max = starts ? -INFINITY : load(job.state, token, SoftmaxState::kMax);
  const float old_others = starts ? 0 : load(job.state, token, SoftmaxState::kOthers);
  const Row logits = row_of(job.logits, token);
  const Index label = job.labels[token] - job.first_id;

  float max = old_max;
  for_team_columns(logits.count, kRun, [&](Index col) {
    const Run run = logits.run(col);
    for_run([&](int i) { max = col + i < logits.count ? fmaxf(max, run[i]) : max; });
  });
  max = team_max(max);

  float others = 0;
  for_team_columns(logits.count, kRun, [&](Index col) {
    const Run run = logits.run(col);
    const Run weights = make_run([&](int i) {
      const float weight = col + i < logits.count && col + i != label ? expf(run[i] - max) : 0.0F;
      others += weight;
      return weight * cap_slope(run[i], job.soft_cap);
    });
    if (job.weights) row_of(job.weights, token).set_run(col, weights);
  });
  others = team_sum(others);

  const float shrink = expf(old_max - max);
  if (thread() == 0) {
    store(job.state, token, SoftmaxState::kMax, max);
    store(job.state, token, SoftmaxState::kOthers,
          starts ? others : fmaf(old_others, shrink, others));
    if (label >= 0 && label < logits.count) {
      store(job.state, token, SoftmaxState::kLabelLogit, logits[label]);
    }
  }
  // Most slices bring no new maximum.
  if (!job.mixture || (!starts && shrink == 1)) return;
  const Row mixture = row_of(job.mixture, token);
  for_team_columns(mixture.count, kRun, [&](Index col) {
    const Run old = starts ? Run{} : mixture.run(col);
    mixture.set_run(col, make_run([&](int i) { return starts ? 0.0F : old[i] * shrink; }));
  });
}

GRAFT_KERNEL(finish_logprobs) {
  const Place place = own_place(job.state.rows, imax(job.mixture.cols, 1), kRun);
  if (!place.inside) return;
  const Softmax softmax(job.state, place.row);
  if (place.col == 0) {
    const float gap = softmax.label_logit - softmax.max;
    store(job.logprobs, place.row, 0,
          gap == 0 ? -log1pf(softmax.others) : gap - logf(softmax.total));
  }
  if (!job.mixture) return;
  const float pull = softmax.others * cap_slope(softmax.label_logit, job.soft_cap);
  const Run mixture = row_of(job.mixture, place.row).run(place.col);
  const Run label_row = row_of(job.label_rows, place.row).run(place.col);
  const float scale = -job.dlogprobs[place.row];
  const Run gradient = make_run(
      [&](int i) { return scale * fmaf(-pull, label_row[i], mixture[i]) / softmax.total; });
  row_of(job.mixture, place.row).set_run(place.col, gradient);
}

GRAFT_KERNEL(logit_gradient) {
  const Place place = own_place(job.logits.rows, job.logits.cols, kRun);
  if (!place.inside) return;
  const Softmax softmax(job.state, place.row);
  const Index label = job.labels[place.row] - job.first_id - place.col;
  const float factor = -job.dlogprobs[place.row] / softmax.total;
  const Run logits = row_of(job.logits, place.row).run(place.col);
  const Run gradient = make_run([&](int i) {
    const float weight = i == label ? -softmax.others : expf(logits[i] - softmax.max);
    return factor * cap_slope(logits[i], job.soft_cap) * weight;
  });
  row_of(job.dlogits, place.row).set_run(place.col, gradient);
}

}  // namespace graft::cuda
