#include "model/heads/language_model.h"

#include "ops/tensor_shards.h"

namespace graft {
namespace {

Value head_input(Pass& pass, const BlockContext& outer, const BlockState& state) {
  const Value rows = select_outputs(pass, state.hidden);
  const Index count = outer.spec.streams.count;
  if (count == 0) return norm(pass, rows, outer[Role::FinalNorm], outer.norm_settings());
  const Value streams = norm(pass, rows, outer[Role::FinalNorm], outer.streams_norm_settings());
  const Value to_mix = second_view(pass, streams);
  const Value narrow = linear(pass, streams, {&outer[Role::FinalStreamsDown]})[0];
  return gated_mean(pass, to_mix, narrow, outer[Role::FinalStreamsUp], count);
}

}  // namespace

void run_language_model_head(Pass& pass, const BlockContext& outer, const BlockState& state,
                             HeadOutput output, const Matrix& result) {
  const SublayerScope scope(pass);
  const Value x = enter_shards(pass, head_input(pass, outer, state));
  const Head head{outer[Role::Head], outer.spec.logit_soft_cap};
  (output == HeadOutput::Logits ? head_logits : head_logprobs)(pass, x, head, result);
}

}  // namespace graft
