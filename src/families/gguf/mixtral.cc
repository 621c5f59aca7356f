// How GGUF holds Mixtral, and MiniMax-M2, which grew out of it.
#include "families/gguf/expert_rules.h"

namespace graft {
namespace {

bool has_experts(const Gguf& file) {
  return file.integer(file.text("general.architecture") + ".expert_count", 0) > 0;
}

void read_repeated_width(GgufReading& in) {
  const Index width = in.uniform("feed_forward_length");
  if (in.uniform("expert_feed_forward_length", width) != width) {
    in.refuse("expert_feed_forward_length", "but must be the feed-forward length");
  }
}

}  // namespace

extern const GgufFamily kMixtralGguf{
    .architecture = "llama",
    .model_type = "mixtral",
    .model_class = "MixtralForCausalLM",
    .rules = {kSparseSizes<14336>,
              kStatedHeadSize,
              kVocabularySize,
              kRope<1000000>,
              kRopeColumns,
              kRopeDivisors,
              kLocalExperts,
              {nullptr, read_repeated_width}},
    .vocabulary = llama_vocabulary(),
    .interleaved_rope = true,
    .claims = has_experts,
};

extern const GgufFamily kMiniMaxM2Gguf{
    .architecture = "minimax-m2",
    .model_type = "minimax_m2",
    .model_class = "MiniMaxM2ForCausalLM",
    .rules = {kSparseSizes<1536>,
              kHeadSize,
              kRope<5000000>,
              kRopeColumns,
              kLocalExperts,
              kSigmoidRouting,
              {write_expert_width, read_repeated_width}},
    .vocabulary = {.preferred_pre_tokenizers = {"minimax-m2"}},
};

}  // namespace graft
