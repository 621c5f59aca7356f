// Llama 4's text model. Blocks with RoPE attend within chunks; those without see everything, with
// queries that grow with the position. The routing weight multiplies an expert's input.
#include <algorithm>

#include "families/gguf/expert_rules.h"
#include "families/routing.h"

namespace graft {
namespace {

constexpr ModuleNames kNames = [] {
  ModuleNames names = kRotaryNames.with({
      {Role::Gate, "feed_forward.gate_proj"},
      {Role::Up, "feed_forward.up_proj"},
      {Role::Down, "feed_forward.down_proj"},
      {Role::Router, "feed_forward.router"},
      {Role::ExpertGateUp, "feed_forward.experts.gate_up_proj"},
      {Role::ExpertDown, "feed_forward.experts.down_proj"},
      {Role::SharedGate, "feed_forward.shared_expert.gate_proj"},
      {Role::SharedUp, "feed_forward.shared_expert.up_proj"},
      {Role::SharedDown, "feed_forward.shared_expert.down_proj"},
  });
  names.transposed_experts = true;
  return names;
}();

void read_reach(const Config& config, const BlockFilter& has_rope, ModelSpec& spec) {
  constexpr std::string_view kChunked = "chunked_attention";
  constexpr std::string_view kChunk = "attention_chunk_size";
  // The first releases have a number here.
  constexpr std::string_view kTuning = "attn_temperature_tuning";
  const Index chunk = config.is_null(kChunk) ? 0 : config.size(kChunk, 8192);
  const bool tunes = config.has(kTuning) ? config.is_set(kTuning) : !config.is_null(kTuning);
  const Index blocks = std::ssize(spec.blocks);
  const std::vector<std::string> types =
      read_layer_types(config, blocks, {kFullAttention, kChunked});
  if (chunk == 0 && std::ranges::find(types, kChunked) != types.end()) {
    config.refuse(kChunk, "but 'layer_types' has chunked layers");
  }
  for (Index block = 0; block < blocks; ++block) {
    AttentionSpec& attention = attention_of(spec.blocks[block]);
    if (types.empty() ? has_rope(block) : types[block] == kChunked) attention.chunk = chunk;
    if (has_rope(block)) {
      attention.unit_heads = config.flag("use_qk_norm", true);
    } else if (tunes) {
      attention.temperature = {static_cast<float>(config.number("attn_scale", 0.1)),
                               config.size("floor_scale", 8192)};
    }
  }
}

BlockFilter read_sparse_blocks(const Config& config) {
  if (config.has("moe_layers")) {
    return [sparse = config.integers("moe_layers")](Index block) {
      return std::ranges::find(sparse, block) != sparse.end();
    };
  }
  const Index step = config.size("interleave_moe_layer_step", 1);
  return [step](Index block) { return (block + 1) % step == 0; };
}

ModelSpec read_spec(const Config& config) {
  refuse_per_layer_config(config);
  const RotaryTraits traits{
      .vocabulary = 202048,
      .hidden = 5120,
      .width = 8192,
      .blocks = 48,
      .max_positions = 131072,
      .heads = 40,
      .num_kv_heads = 8,
      .head_size = 128,
      .epsilon = 1e-5,
      .projection_bias = config.flag("attention_bias", false),
      .interleaved = true,
      .rope = {.theta = 500000},
  };
  const AttentionSpec attention = read_attention(config, traits);
  ModelSpec spec = read_decoder(config, traits, attention);
  const BlockFilter has_rope = read_rope_blocks(config, std::ssize(spec.blocks));
  read_reach(config, has_rope, spec);
  add_rope(spec, read_rope(config, traits.rope, attention.head_size, spec.max_positions), traits,
           has_rope);

  const Index dense_width = config.size("intermediate_size_mlp", 16384);
  for (BlockSpec& block : spec.blocks) {
    std::get<DenseFeedForwardSpec>(block.feed_forward).width = dense_width;
  }
  RoutingRule routing = read_routing(config, {"num_local_experts", 16}, {"num_experts_per_tok", 1});
  routing.scores = RoutingRule::Scores::Sigmoid;
  const Index width = config.size("intermediate_size", traits.width);
  add_experts(spec,
              {.routing = routing, .width = width, .weights_input = true, .shared_width = width},
              read_sparse_blocks(config));
  return spec;
}

// How GGUF holds Llama 4. It has no keys for most of what is special about the attention, since
// llama.cpp assumes the releases' settings.

constexpr std::string_view kWindow = "attention.sliding_window";
constexpr std::string_view kStep = "interleave_moe_layer_step";
constexpr Index kChunk = 8192;

void write_keys(GgufWriting& out) {
  write_shared_sizes(out);
  write_head_counts(out);
  out.set_size("feed_forward_length", out.config.size("intermediate_size_mlp", 16384));
  out.set_size(kStep, out.config.size(kStep, 1));
  write_expert_width(out);
  const auto is_chunked = [](const BlockSpec& block) {
    return std::get<AttentionSpec>(block.mixer).chunk > 0;
  };
  if (std::ranges::none_of(out.spec.blocks, is_chunked)) out.set_size(kWindow, 0);
}

void read_keys(GgufReading& in) {
  read_shared_sizes(in);
  read_kv_heads(in);
  in.set("intermediate_size_mlp", in.uniform("feed_forward_length"));
  in.set("intermediate_size", in.uniform("expert_feed_forward_length"));
  in.set(kStep, in.size(kStep));
  // llama.cpp knows Maverick, which has no such norms, by its number of experts.
  in.set("use_qk_norm", in.size("expert_count") != 128);

  const Index chunk = in.size(kWindow, kChunk);
  if (chunk != 0 && chunk != kChunk) in.refuse(kWindow, "but must be 0 or 8192 in this family");
  in.set("attention_chunk_size", kChunk);
  in.set("attn_temperature_tuning", chunk != 0);
  in.set("floor_scale", kChunk);
  in.set("attn_scale", 0.1);
  if (chunk == 0) {
    in.set("layer_types", std::vector<std::string>(in.blocks(), "full_attention"));
  }
}

const GgufFamily kGguf{
    .architecture = "llama4",
    .model_type = "llama4_text",
    .model_class = "Llama4ForCausalLM",
    .rules = {{write_keys, read_keys},
              kHeadSize,
              kVocabularySize,
              kBiases,
              kRope<500000>,
              kRopeColumns,
              kRopeDivisors,
              kRopeBlocks,
              kLocalExperts},
    .vocabulary = {.preferred_pre_tokenizers = {"llama4"}},
    .often_wrapped = true,
};

}  // namespace

extern const Family kLlama4{read_spec, kNames, &kGguf};

}  // namespace graft
