#include "ops/tensor_shards.h"

#include <cmath>

namespace graft {
namespace {

void sum_in_place(Pass& pass, const Matrix& values) {
  const ArenaScope temporaries(pass.scratch);
  const bool as_it_lies = values.type == DType::F32 && values.row_stride == values.cols;
  const Matrix sums = as_it_lies ? values : pass.scratch.take(DType::F32, values.rows, values.cols);
  if (!as_it_lies) pass.run(Copy{.from = values, .to = sums});
  const RankGroup& group = pass.peers->tensor;
  pass.peers->traffic.tensor += all_reduce_bytes(float_bytes(DType::F32, sums.size()), group.size);
  if (pass.computes()) {
    group.device->wait(group.device->all_reduce({sums.floats(), std::size_t(sums.size())}));
  }
  if (!as_it_lies) pass.run(Copy{.from = sums, .to = values});
}

}  // namespace

Value enter_shards(Pass& pass, const Value& x) {
  if (pass.splits_tensors() && x.gradient != nullptr) {
    pass.tape.record([dx = x.gradient](Pass& back) { sum_in_place(back, dx->matrix); });
  }
  return x;
}

Value sum_partials(Pass& pass, const Value& partial) {
  if (pass.splits_tensors()) sum_in_place(pass, partial.data);
  return partial;
}

Residual begin_partial_sum(Pass& pass, const Residual& sum) {
  Residual partial = sum;
  if (!pass.splits_tensors()) return partial;
  partial.data = pass.scratch.take(DType::F32, sum.data.rows, sum.data.cols);
  pass.run(Fill{partial.data, 0});
  return partial;
}

void add_partial_sums(Pass& pass, const Residual& partial, Residual& sum) {
  sum.needs_gradient = partial.needs_gradient;
  if (!pass.splits_tensors()) return;
  if (pass.observer != nullptr) pass.observer->on_partial_sum(pass, partial.data, sum.data);
  sum_in_place(pass, partial.data);
  pass.run(Copy{.from = partial.data, .to = sum.data, .accumulate = true});
}

Value own_columns(Pass& pass, const Value& x, Range columns) {
  if (columns.count == x.data.cols) return x;
  const Value y =
      pass.value(pass.take(x.data.type, x.data.rows, columns.count), x.gradient != nullptr);
  pass.run(Copy{.from = x.data.col_range(columns.first, columns.count), .to = y.data});
  if (y.gradient == nullptr) return y;
  pass.tape.record([x, y, columns](Pass& back) {
    const Matrix dx = back.gradient_for(x);
    const ArenaScope temporaries(back.scratch);
    const Matrix padded = back.scratch.take(DType::F32, dx.rows, dx.cols);
    back.run(Fill{padded, 0});
    back.run(Copy{y.gradient->matrix, padded.col_range(columns.first, columns.count)});
    back.run(Copy{padded, dx});
  });
  return y;
}

OwnIds own_ids(Pass& pass, Indices all, std::int32_t foreign, std::vector<std::int32_t>& memory) {
  if (!pass.splits_tensors()) return {all};
  const Range own = pass.peers->vocabulary;
  std::vector<float>& mask = pass.peers->floats;
  memory.clear();
  mask.clear();
  for (const std::int32_t id : all) {
    memory.push_back(own.contains(id) ? id - static_cast<std::int32_t>(own.first) : foreign);
    mask.push_back(own.contains(id) ? 1 : 0);
  }
  const OwnIds result{memory, pass.take(DType::F32, std::ssize(all), 1)};
  pass.upload(mask, result.mask);
  return result;
}

void join_softmaxes(Pass& pass, const Matrix& state, const Matrix& mixture) {
  if (!pass.splits_tensors()) return;
  Peers& peers = *pass.peers;
  const RankGroup& group = peers.tensor;
  const Index size = state.size();
  const Index bytes = float_bytes(DType::F32, size);
  const ArenaScope temporaries(pass.scratch);
  const Matrix factors = pass.scratch.take(DType::F32, state.rows, 1);
  peers.traffic.tensor += bytes * (group.size - 1);
  if (!pass.computes()) return;

  // Every rank's states, then the joined ones, then the factors.
  peers.floats.resize((group.size + 1) * size + state.rows);
  const std::span<float> host = peers.floats;
  const std::span<float> own = host.subspan(group.rank * size, size);
  const std::span<float> joined = host.subspan(group.size * size, size);
  pass.download(state, own);
  for (Index row = 0; row < state.rows; ++row) {
    if (peers.vocabulary.contains(pass.batch.labels[row])) continue;
    own[row * SoftmaxState::kColumns + SoftmaxState::kLabelLogit] = 0;
  }
  peers.ranges.clear();
  for (int rank = 0; rank < group.size; ++rank) peers.ranges.push_back({rank * bytes, bytes});
  group.comm->wait(group.comm->all_gather(std::as_bytes(own).data(),
                                          std::as_writable_bytes(host).data(), peers.ranges));

  for (Index row = 0; row < state.rows; ++row) {
    const Index at = row * SoftmaxState::kColumns;
    const auto of = [&](int rank, Index column) { return host[rank * size + at + column]; };
    float max = of(0, SoftmaxState::kMax);
    for (int rank = 1; rank < group.size; ++rank) max = std::max(max, of(rank, SoftmaxState::kMax));
    const auto factor = [&](int rank) { return std::exp(of(rank, SoftmaxState::kMax) - max); };
    float others = 0;
    float label_logit = 0;
    for (int rank = 0; rank < group.size; ++rank) {
      others += factor(rank) * of(rank, SoftmaxState::kOthers);
      label_logit += of(rank, SoftmaxState::kLabelLogit);
    }
    joined[at + SoftmaxState::kMax] = max;
    joined[at + SoftmaxState::kOthers] = others;
    joined[at + SoftmaxState::kLabelLogit] = label_logit;
    host.last(state.rows)[row] = factor(group.rank);
  }
  pass.upload(joined, state);
  if (!mixture) return;
  pass.upload(host.last(state.rows), factors);
  pass.run(Copy{.from = mixture, .to = mixture, .row_scales = factors});
}

}  // namespace graft
