#include <algorithm>

#include "ops/lora.h"
#include "ops/tensor_shards.h"

namespace graft {
namespace {

// The logits from `first` on, as many as `logits` has columns.
void compute_logits(Pass& pass, const Matrix& x, const LoraUpdate& lora, const Head& head,
                    const Matrix& logits, Index first) {
  const Module& module = head.module;
  Gemm gemm{.out = logits, .bias = module.bias.value.col_range(first, logits.cols)};
  gemm.add(x, module.weight.value.row_range(first, logits.cols).transposed(),
           pass.low_precision.head_and_experts && !module.weight.trains());
  lora.add_if_fused(gemm, first);
  pass.run(gemm);
  LoraUpdate::add_unfused(pass, x, {&lora, 1}, {&logits, 1}, first);
  if (head.soft_cap != 0)
    pass.run(Activation{Nonlinearity::SoftCap, logits, {}, logits, head.soft_cap});
}

// Calls `body(first id, logits)` for each slice of the vocabulary.
template <class Body>
void for_slices(Pass& pass, const Matrix& x, const LoraUpdate& lora, const Head& head,
                const Body& body) {
  const Index vocabulary = head.module.weight.value.rows;
  for (Index first = 0; first < vocabulary; first += pass.vocabulary_slice) {
    const ArenaScope scope(pass.scratch);
    const Matrix logits =
        pass.scratch.take(DType::F32, x.rows, std::min(pass.vocabulary_slice, vocabulary - first));
    compute_logits(pass, x, lora, head, logits, first);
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

LoraUpdate start_lora(Pass& pass, const Matrix& x, const Module& head) {
  const LoraUpdate lora(pass, head, x.rows);
  Gemms gemms(pass);
  lora.find_u(pass, x, gemms);
  gemms.run();
  return lora;
}

// A frozen head's input gradient is the softmax-weighted mixture of its rows, less the label's
// row. That mixture is summed along with the softmax, as attention sums its values, so that the
// logits are computed once.
void run_frozen_head(Pass& pass, const Value& x, const Head& head, Indices labels,
                     const Matrix& state) {
  const Matrix& weight = head.module.weight.value;
  const Matrix mixture = pass.saved.take(DType::F32, x.data.rows, x.data.cols);
  for_slices(pass, x.data, {}, head, [&](Index first, const Matrix& logits) {
    const Matrix weights = pass.scratch.take(pass.compute, logits.rows, logits.cols);
    pass.run(FoldLogits{logits, first, labels, state, weights, mixture, head.soft_cap});
    // Never in int8: where the rows share a large mean, the label's row cancels it and leaves the
    // rounding. On GPT-2 that tripled the gradient's error.
    pass.run(Gemm{.out = mixture, .accumulate = true}.add(weights,
                                                          weight.row_range(first, logits.cols)));
  });
  join_softmaxes(pass, state, mixture);
  pass.tape.record([x, head, state, mixture](Pass& back) {
    const Matrix dx = back.gradient_for(x);
    const ArenaScope temporaries(back.scratch);
    back.run(FinishLogprobs{state, back.scratch.take(DType::F32, state.rows, 1), mixture,
                            label_rows(back, head.module.weight.value), back.dlogprobs,
                            head.soft_cap});
    back.run(Copy{.from = mixture, .to = dx});
  });
}

// The head's own gradients need the finished softmax, so the logits are computed again.
void trained_head_backward(Pass& pass, const Value& x, const LoraUpdate& lora, const Head& capped,
                           Indices labels, const Matrix& state) {
  const Module& head = capped.module;
  const Matrix dx = pass.gradient_for(x);
  const Matrix dx_sum = dx ? pass.scratch.take(DType::F32, dx.rows, dx.cols) : Matrix{};
  const Matrix du_sum = lora ? pass.scratch.take(DType::F32, x.data.rows, lora.u().cols) : Matrix{};
  Gemms gemms(pass);
  for_slices(pass, x.data, lora, capped, [&](Index first, const Matrix& logits) {
    const Parameter weight = head.weight.row_range(first, logits.cols);
    const Matrix dlogits = pass.scratch.take(pass.compute, logits.rows, logits.cols);
    pass.run(LogitGradient{logits, first, labels, state, pass.dlogprobs, dlogits, capped.soft_cap});

    if (dx) gemms.add({.out = dx_sum, .accumulate = first > 0}).add(dlogits, weight.value);
    lora.backward_b(dlogits, first, du_sum, gemms);
    if (weight.trains()) gemms.add(weight_gradient(weight.gradient, dlogits, x.data));
    gemms.run();
    if (head.bias.trains()) {
      pass.run(ColumnSums{dlogits, head.bias.gradient.col_range(first, logits.cols)});
    }
  });
  if (dx) pass.run(Copy{.from = dx_sum, .to = dx});
  if (!lora) return;

  const Matrix du = pass.in_compute_type(du_sum);
  lora.backward_a(pass, x.data, du, gemms);
  gemms.run();
  if (dx) lora.add_input_gradient(pass, du, dx);
}

}  // namespace

void head_logprobs(Pass& pass, const Value& x, const Head& head, const Matrix& logprobs) {
  const Module& module = head.module;
  const Indices labels = labels_of(pass, module.weight.value.rows);
  const Matrix state = pass.take(DType::F32, x.data.rows, SoftmaxState::kColumns);
  const LoraUpdate lora = start_lora(pass, x.data, module);
  if (x.gradient != nullptr && !lora && !module.trains()) {
    run_frozen_head(pass, x, head, labels, state);
  } else {
    for_slices(pass, x.data, lora, head, [&](Index first, const Matrix& logits) {
      pass.run(FoldLogits{logits, first, labels, state});
    });
    join_softmaxes(pass, state, {});
    if (pass.recording && (x.gradient != nullptr || pass.trains(module))) {
      pass.tape.record([x, lora, head, labels, state](Pass& back) {
        trained_head_backward(back, x, lora, head, labels, state);
      });
    }
  }
  pass.run(FinishLogprobs{state, logprobs});
}

void head_logits(Pass& pass, const Value& x, const Head& head, const Matrix& logits) {
  compute_logits(pass, x.data, start_lora(pass, x.data, head.module), head, logits, 0);
}

}  // namespace graft
