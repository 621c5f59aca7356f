#include "train/shard_results.h"

#include <algorithm>

namespace graft {

void ShardResults::begin_step() {
  tally_ = {};
  output_.clear();
}

void ShardResults::count(const MicroBatchDone& done) {
  const Range vocabulary = runtime_.base().on_rank().model_shard().vocabulary;
  for (std::size_t i = 0; i < done.logprobs.size(); ++i) {
    if (!vocabulary.contains(done.batch.labels[i])) continue;
    tally_.loss_sum -= done.logprobs[i];
    ++tally_.samples;
  }
}

void ShardResults::on_partial_sum(Pass& pass, const Matrix& partial, const Matrix& residual) {
  if (!pass.computes()) return;
  if (partial.size() > capacity_) {
    capacity_ = partial.size();
    memory_ = runtime_.backend().allocate(float_bytes(DType::F32, capacity_));
  }
  partial_ = Matrix::dense(memory_.get(), DType::F32, partial.rows, partial.cols);
  pass.run(Copy{.from = partial, .to = partial_});
  if (runtime_.mesh().tensor.rank == 0)
    pass.run(Copy{.from = residual, .to = partial_, .accumulate = true});
}

void ShardResults::on_hidden_states(Pass& pass, const Matrix& hidden) {
  if (!pass.computes()) return;
  const ModelSpec& spec = runtime_.model().spec();
  const BlockSpec& last = spec.blocks.back();
  const bool ends_in_partial_sums = pass.splits_tensors() && !last.output_norms &&
                                    !last.scales_stream &&
                                    spec.streams.count + spec.per_layer_input.width == 0;
  output_.resize(output_.size() + hidden.size());
  // Otherwise the first rank has all of the output, and the others zeros.
  if (ends_in_partial_sums || runtime_.mesh().tensor.rank == 0) {
    pass.download(ends_in_partial_sums ? partial_ : hidden, std::span(output_).last(hidden.size()));
  }
}

void ShardResults::end_step(const GradientNorms& norms) {
  const Mesh& mesh = runtime_.mesh();
  const std::vector<Tally> tallies = gather_values(mesh.all, tally_);
  const std::size_t shards = mesh.tensor.size;
  const std::span<const std::byte> own = std::as_bytes(std::span(output_));
  const std::vector<std::byte> outputs =
      own.empty() ? std::vector<std::byte>()
                  : gather_bytes(mesh.tensor, own, std::vector<Index>(shards, std::ssize(own)));
  latest_.clear();
  for (std::size_t shard = 0; shard < shards; ++shard) {
    Tally sum;
    for (std::size_t rank = shard; rank < tallies.size(); rank += shards) {
      sum.loss_sum += tallies[rank].loss_sum;
      sum.samples += tallies[rank].samples;
    }
    std::vector<float> output(output_.size());
    std::ranges::copy(std::span(outputs).subspan(shard * own.size(), own.size()),
                      reinterpret_cast<std::byte*>(output.data()));
    const double loss = sum.loss_sum / std::max(static_cast<double>(sum.samples), 1.0);
    latest_.push_back(
        {std::move(output), static_cast<float>(loss), norms.of_shards[shard], sum.samples});
  }
}

}  // namespace graft
