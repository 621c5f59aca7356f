#include "families/gguf/expert_rules.h"

#include <algorithm>

namespace graft {

void write_sparse_sizes(GgufWriting& out, Index default_width) {
  write_shared_sizes(out);
  write_head_counts(out);
  if (const Index width = out.config.integer("intermediate_size", default_width); width > 0) {
    out.set_size("feed_forward_length", width);
  }
}

void read_sparse_sizes(GgufReading& in) {
  read_shared_sizes(in);
  read_kv_heads(in);
  if (in.has("feed_forward_length") && in.per_block("feed_forward_length")[0] > 0) {
    in.set("intermediate_size", in.uniform("feed_forward_length"));
  }
}

void write_expert_counts(GgufWriting& out) {
  out.set_size("expert_count", out.experts().routing.experts);
  out.set_size("expert_used_count", out.experts().routing.chosen);
}

void read_expert_counts(GgufReading& in, std::string_view config_key) {
  in.set(config_key, in.size("expert_count"));
  in.set("num_experts_per_tok", in.uniform("expert_used_count"));
}

void write_expert_width(GgufWriting& out) {
  out.set_size("expert_feed_forward_length", out.experts().width);
}

Index read_expert_width(GgufReading& in) {
  if (const Index width = in.uniform("expert_feed_forward_length", 0); width > 0) return width;
  return in.uniform("feed_forward_length") / std::max<Index>(in.uniform("expert_used_count"), 1);
}

void read_repeated_width(GgufReading& in) {
  const Index width = in.uniform("feed_forward_length");
  if (in.uniform("expert_feed_forward_length", width) != width) {
    in.refuse("expert_feed_forward_length", "but must be the feed-forward length");
  }
}

void write_grouped_experts(GgufWriting& out) {
  const ExpertsSpec& layer = out.experts();
  write_expert_counts(out);
  write_expert_width(out);
  const auto first_sparse = std::ranges::find_if(out.spec.blocks, [](const BlockSpec& block) {
    return std::holds_alternative<ExpertsSpec>(block.feed_forward);
  });
  out.set_size("leading_dense_block_count", first_sparse - out.spec.blocks.begin());
  out.set_size("expert_shared_count", layer.shared_width / layer.width);
  out.set_number("expert_weights_scale", layer.routing.scale);
  if (layer.routing.scores == RoutingRule::Scores::Sigmoid || out.config.has("n_group")) {
    out.set_size("expert_group_count", layer.routing.groups);
    out.set_size("expert_group_used_count", layer.routing.chosen_groups);
  }
}

void read_grouped_experts(GgufReading& in) {
  read_expert_counts(in, "n_routed_experts");
  in.set("moe_intermediate_size", read_expert_width(in));
  in.set("first_k_dense_replace", in.size("leading_dense_block_count", 0));
  in.set("n_shared_experts", in.size("expert_shared_count"));
  const double scale = in.number("expert_weights_scale", 0);
  in.set("routed_scaling_factor", scale != 0 ? scale : 1);
  in.set("norm_topk_prob", in.size("expert_weights_norm", 0) != 0);
  const Index groups = in.size("expert_group_count", 1);
  const Index chosen_groups = in.size("expert_group_used_count", groups);
  in.set("n_group", std::max<Index>(groups, 1));
  in.set("topk_group", groups > 1 ? chosen_groups : 1);
}

const GgufRule kLocalExperts = {
    write_expert_counts, [](GgufReading& in) { read_expert_counts(in, "num_local_experts"); }};

// The converter writes it only for a config that says so, but llama.cpp needs it from all.
const GgufRule kSigmoidRouting = {
    [](GgufWriting& out) { out.set_size("expert_gating_func", kSigmoidScores); },
    [](GgufReading& in) {
      if (in.size("expert_gating_func", kSigmoidScores) != kSigmoidScores) {
        in.refuse("expert_gating_func", "but this family scores its experts by sigmoids, or 2");
      }
    }};

}  // namespace graft
