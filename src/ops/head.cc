#include <algorithm>

#include "ops/lora.h"
#include "ops/mixed_lora.h"
#include "ops/tensor_shards.h"

namespace graft {
namespace {

// The logits from `first` on, as many as `logits` has columns.
void compute_logits(Pass& pass, const Matrix& x, const Matrix& u, const Head& head,
                    const Matrix& logits, Index first) {
  Gemm gemm = linear_gemm(x, u, head.module, logits, first);
  gemm.term_list[0].low_precision =
      pass.low_precision.head_and_experts && !head.module.weight.trains();
  pass.run(gemm);
  // A batch of several adapters takes the whole vocabulary at once.
  const AdaptedOutput output{&head.module, logits};
  add_run_updates(pass, x, {&output, 1});
  if (head.soft_cap != 0)
    pass.run(Activation{Nonlinearity::SoftCap, logits, {}, logits, head.soft_cap});
}

// Calls `body(first id, logits)` for each slice of the vocabulary.
template <class Body>
void for_slices(Pass& pass, const Matrix& x, const Matrix& u, const Head& head, const Body& body) {
  const Index vocabulary = head.module.weight.value.rows;
  for (Index first = 0; first < vocabulary; first += pass.vocabulary_slice) {
    const ArenaScope scope(pass.scratch);
    const Matrix logits =
        pass.scratch.take(DType::F32, x.rows, std::min(pass.vocabulary_slice, vocabulary - first));
    compute_logits(pass, x, u, head, logits, first);
    body(first, logits);
  }
}

// Another rank's labels lie just beyond this one's part of the vocabulary.
Indices labels_of(Pass& pass, Index vocabulary) {
  if (pass.splits_tensors()) {
    const auto beyond = static_cast<std::int32_t>(vocabulary);
    return own_ids(pass, pass.batch.labels, beyond, pass.peers->own_labels).ids;
  }
  ensure(std::ranges::all_of(pass.batch.labels, [&](Index label) { return label < vocabulary; }),
         "labels within the vocabulary");
  return pass.batch.labels;
}

// The head's row for each label, or zeros where another rank has it.
Matrix label_rows(Pass& pass, const Matrix& weight) {
  const OwnIds labels = pass.splits_tensors()
                            ? own_ids(pass, pass.batch.labels, 0, pass.peers->integers)
                            : OwnIds{pass.batch.labels};
  const Matrix rows = pass.scratch.take(pass.compute, std::ssize(labels.ids), weight.cols);
  pass.run(Copy{.from = weight, .to = rows, .from_rows = labels.ids, .row_scales = labels.mask});
  return rows;
}

Matrix head_lora_down(Pass& pass, const Matrix& x, const Module& head) {
  Gemms gemms;
  const Matrix u = lora_down(pass, x, head, pass.batch.output_keys, gemms);
  gemms.run(pass);
  return u;
}

// A frozen head's input gradient is the softmax-weighted mixture of its rows, less the label's
// row. That mixture is summed along with the softmax, as attention sums its values, so that the
// logits are computed once.
void frozen_head_loss(Pass& pass, const Value& x, const Head& head, Indices labels,
                      std::span<const float> dlogprobs, const Matrix& state,
                      const Matrix& logprobs) {
  const Matrix& weight = head.module.weight.value;
  const Matrix mixture = pass.saved.take(DType::F32, x.data.rows, x.data.cols);
  for_slices(pass, x.data, {}, head, [&](Index first, const Matrix& logits) {
    const Matrix weights = pass.scratch.take(pass.compute, logits.rows, logits.cols);
    pass.run(FoldLogits{logits, first, labels, state, weights, mixture, head.soft_cap});
    // Never in bytes: where the rows share a large mean, the label's row cancels it and leaves the
    // rounding. On GPT-2 that tripled the gradient's error.
    pass.run(Gemm{.out = mixture, .accumulate = true}.add(weights,
                                                          weight.row_range(first, logits.cols)));
  });
  join_softmaxes(pass, state, mixture);
  pass.run(
      FinishLogprobs{state, logprobs, mixture, label_rows(pass, weight), dlogprobs, head.soft_cap});
  pass.tape.record(
      [x, mixture](Pass& back) { back.run(Copy{.from = mixture, .to = back.gradient_for(x)}); });
}

// The head's own gradients need the finished softmax, so the logits are computed again.
void trained_head_backward(Pass& pass, const Value& x, const Matrix& u, const Head& capped,
                           Indices labels, std::span<const float> dlogprobs, const Matrix& state) {
  const Module& head = capped.module;
  const Matrix dx = pass.gradient_for(x);
  const Lora& lora = head.lora;
  const Matrix dx_sum = dx ? pass.scratch.take(DType::F32, dx.rows, dx.cols) : Matrix{};
  const Matrix du_sum = lora ? pass.scratch.take(DType::F32, u.rows, u.cols) : Matrix{};
  for_slices(pass, x.data, u, capped, [&](Index first, const Matrix& logits) {
    const auto slice = [&](const Matrix& matrix) { return matrix.row_range(first, logits.cols); };
    const Matrix dlogits = pass.scratch.take(pass.compute, logits.rows, logits.cols);
    pass.run(LogitGradient{logits, first, labels, state, dlogprobs, dlogits, capped.soft_cap});
    Gemms gemms;
    const bool later = first > 0;
    if (dx) gemms.add({.out = dx_sum, .accumulate = later}).add(dlogits, slice(head.weight.value));
    if (lora) {
      gemms.add({.out = du_sum, .alpha = lora.scale, .accumulate = later})
          .add(dlogits, slice(lora.b.value));
    }
    if (lora.b.trains()) gemms.add(weight_gradient(slice(lora.b.gradient), dlogits, u));
    if (head.weight.trains()) {
      gemms.add(weight_gradient(slice(head.weight.gradient), dlogits, x.data));
    }
    gemms.run(pass);
    if (head.bias.trains()) {
      pass.run(ColumnSums{dlogits, head.bias.gradient.col_range(first, logits.cols)});
    }
  });
  if (dx) pass.run(Copy{.from = dx_sum, .to = dx});
  if (!lora) return;
  const Matrix du = pass.in_compute_type(du_sum);
  const TokenKeys keys = pass.batch.output_keys;
  if (lora.trains()) {
    pass.run(weight_gradient(lora.a.gradient, du, lora_input(pass, x.data, head, keys)));
  }
  if (dx) add_lora_input_gradient(pass, du, head, keys, dx);
}

}  // namespace

void head_loss(Pass& pass, const Value& x, const Head& head, std::span<const float> dlogprobs,
               const Matrix& logprobs) {
  const Module& module = head.module;
  const Indices labels = labels_of(pass, module.weight.value.rows);
  const Matrix state = pass.take(DType::F32, x.data.rows, SoftmaxState::kColumns);
  if (x.gradient != nullptr && !module.lora && !module.trains()) {
    frozen_head_loss(pass, x, head, labels, dlogprobs, state, logprobs);
    return;
  }
  const Matrix u = head_lora_down(pass, x.data, module);
  for_slices(pass, x.data, u, head, [&](Index first, const Matrix& logits) {
    pass.run(FoldLogits{logits, first, labels, state});
  });
  join_softmaxes(pass, state, {});
  pass.run(FinishLogprobs{state, logprobs});
  if (!pass.recording || (x.gradient == nullptr && !module.trains())) return;
  pass.tape.record([x, u, head, labels, dlogprobs, state](Pass& back) {
    trained_head_backward(back, x, u, head, labels, dlogprobs, state);
  });
}

void head_logits(Pass& pass, const Value& x, const Head& head, const Matrix& logits) {
  compute_logits(pass, x.data, head_lora_down(pass, x.data, head.module), head, logits, 0);
}

}  // namespace graft
