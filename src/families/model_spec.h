#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "backend/functions.h"

namespace graft {

struct NormSpec {
  float epsilon = 0;
  /// LayerNorm with a bias, rather than RMSNorm.
  bool centered = false;
  /// Added to each weight when it is used. The weights themselves stay as transformers has them.
  float offset = 0;
};

/// How many sets of keys and values may be on their way to later blocks.
inline constexpr int kSharedKeySlots = 2;

/// Picks the keys that a query reads, by cheap scores against the means of groups of keys.
struct IndexerSpec {
  /// 0 for none.
  Index heads = 0;
  Index head_size = 0;
  /// In tokens.
  Index budget = 0;
  Index group = 1;
};

/// The query at position p is multiplied by 1 + scale * log(1 + floor((p + 1) / period)).
struct QueryTemperature {
  /// 0 for none.
  float scale = 0;
  Index period = 0;
};

struct AttentionSpec {
  Index heads = 0;
  Index num_kv_heads = 0;
  Index head_size = 0;
  float scale = 1;
  /// 0 for none.
  Index window = 0;
  /// An index into ModelSpec::rope_frequencies, or -1 for none.
  int rope = -1;
  /// One projection gives queries, keys and values, in that order.
  bool fused_projection = false;
  bool projection_bias = false;
  bool output_bias = false;
  /// Queries and keys are normalised head by head, before RoPE.
  bool qk_norm = false;
  /// RoPE rotates columns 2 i and 2 i + 1 of a head, rather than i and i + half.
  bool interleaved = false;
  /// Multiplies the columns that RoPE rotates. Where all rotate, `scale` holds its square instead.
  float rope_magnitude = 1;
  /// Each score becomes cap * tanh(score / cap). 0 for none.
  float soft_cap = 0;
  /// Values are normalised head by head, without a weight.
  bool value_norm = false;
  /// The key projection's output is the values too.
  bool keys_as_values = false;
  /// Where it leaves its keys and values for later blocks, or -1.
  int shared_slot = -1;
  /// It has no keys and values of its own, and attends to those in `shared_slot`.
  bool reuses_keys = false;
  /// With `qk_norm`: each norm takes all heads at once.
  bool norms_span_heads = false;
  /// Queries and keys are normalised head by head after RoPE, without a weight.
  bool unit_heads = false;
  /// In the query projection each head is followed by a gate, whose sigmoid multiplies its output.
  bool output_gate = false;
  /// Each head's softmax has one more score, which is learned and has no value.
  bool sinks = false;
  /// If not 0, a token sees only those whose position / chunk is its own.
  Index chunk = 0;
  QueryTemperature temperature;
  IndexerSpec indexer;
  /// In one rank's shard of a model with `norms_span_heads`, queries and keys are made whole, and
  /// its own start at these heads.
  Index first_head = 0;
  Index first_kv_head = 0;
};

/// Keys and values are made from one narrow vector for each token, which is all that a KV cache
/// holds beside the rotated columns that all heads' keys share.
struct MlaSpec {
  Index heads = 0;
  /// 0 if the queries have one projection.
  Index query_rank = 0;
  Index kv_lora_rank = 0;
  /// A query or key has these columns, in this order.
  Index qk_nope_head_dim = 0;
  Index qk_rope_head_dim = 0;
  Index value_size = 0;
  float scale = 1;
  int rope = -1;
  bool interleaved = false;
  float rope_magnitude = 1;
  /// On the two narrowing projections and the output.
  bool bias = false;
  /// For the two narrow vectors' norms.
  float epsilon = 0;
};

/// Gated DeltaNet: each value head keeps a matrix that decays, and that each token corrects.
struct GatedDeltaNetSpec {
  Index num_k_heads = 0;
  Index value_heads = 0;
  Index key_size = 0;
  Index value_size = 0;
  /// Of the causal convolution over queries, keys and values, and the function after it.
  Index taps = 0;
  Nonlinearity function = Nonlinearity::Silu;
  Nonlinearity gate_function = Nonlinearity::Silu;
  /// DeltaInput holds the gate too, and DeltaRates takes the place of DeltaStrength and DeltaDecay,
  /// with each key head's strengths and then its decays.
  bool fused_projections = false;
  /// The fused DeltaInput goes key head by key head, each with its query, key, values and gates.
  /// Otherwise all queries come first, then keys, values and gates.
  bool grouped_input = false;
  /// Value head h reads key head h % num_k_heads, rather than h / (value_heads / num_k_heads).
  bool tiled_heads = false;

  Index keys() const { return num_k_heads * key_size; }
  Index values() const { return value_heads * value_size; }
  Index channels() const { return 2 * keys() + values(); }
};

struct DenseFeedForwardSpec {
  Index width = 0;
  Nonlinearity function = Nonlinearity::Silu;
  /// f(gate) * up, rather than f(up).
  bool gated = true;
  bool bias = false;
  /// One projection gives gate and up, in that order.
  bool fused_projection = false;
};

struct ExpertsSpec {
  RoutingRule routing;
  /// Of each expert.
  Index width = 0;
  ExpertGate gate;
  /// On the router and both of an expert's layers.
  bool bias = false;
  /// Each expert has a stored number that is added to its score for the choice alone.
  bool selection_bias = false;
  /// The routing weight multiplies an expert's input, not its output.
  bool weights_input = false;
  /// Of an expert that every token takes. 0 for none.
  Index shared_width = 0;
  /// Its output is multiplied by the sigmoid of a projection to one number.
  bool shared_weight = false;
  /// A dense feed-forward runs beside the experts. The two and the router each normalise the
  /// residual for themselves, the two outputs are normalised before their sum, and each expert has
  /// a learned factor.
  std::optional<DenseFeedForwardSpec> dense;
};

/// Embeddings of the last few tokens' hashes, which a block adds to the residuals before all else.
struct NgramSpec {
  /// For each length from 2 to `length`, there are `heads` hashes.
  Index length = 0;
  Index heads = 0;
  /// Of one head's embedding.
  Index width = 0;
  Index table_rows = 0;
  Index taps = 0;
  /// Nothing before this token counts, and it stands in for what is missing.
  Index end_token = 0;
  /// One for each token of the longest n-gram, the newest first.
  std::vector<std::int64_t> multipliers;
  /// Each hash's number of rows, and its first.
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> offsets;
};

struct BlockSpec {
  std::variant<AttentionSpec, MlaSpec, GatedDeltaNetSpec> mixer;
  std::variant<DenseFeedForwardSpec, ExpertsSpec> feed_forward;
  /// Both sublayers' outputs are normalised before they join the residual.
  bool output_norms = false;
  /// The block ends by multiplying the residual by a stored number.
  bool scales_stream = false;
  std::optional<NgramSpec> ngrams;
};

/// Hyper-connections: several residual streams. A sublayer reads a gated mean of them, and its
/// output is added to each with a weight.
struct StreamsSpec {
  /// 0 for the usual single stream.
  Index count = 0;
  /// Of the projection that gives the gates.
  Index rank = 0;
};

/// A second embedding, of which each block gets its own `width` columns, to gate a third sublayer.
struct PerLayerInputSpec {
  /// 0 for none.
  Index width = 0;
  Index vocabulary = 0;
  Nonlinearity function = Nonlinearity::GeluTanh;
};

/// LongRoPE: a sequence longer than `trained_length` has other frequencies, at all its positions.
struct LongRopeSpec {
  /// 0 for none.
  Index trained_length = 0;
  /// In place of the model's one set.
  std::vector<float> frequencies;

  bool applies_to(Index length) const { return trained_length > 0 && length > trained_length; }
};

/// All that the decoder knows about a model's mathematics.
struct ModelSpec {
  Index vocabulary = 0;
  Index hidden = 0;
  /// The longest sequence that the model is made for.
  Index max_positions = 0;
  bool learned_positions = false;
  bool tied_head = false;
  NormSpec norm;
  /// Radians per position, one for each pair of columns that rotates.
  std::vector<std::vector<float>> rope_frequencies;
  std::vector<BlockSpec> blocks;
  float embedding_scale = 1;
  /// Each logit becomes cap * tanh(logit / cap). 0 for none.
  float logit_soft_cap = 0;
  PerLayerInputSpec per_layer_input;
  LongRopeSpec long_rope;
  StreamsSpec streams;
};

/// Whether any block has experts.
bool has_experts(const ModelSpec& spec);

/// A hash of the settings that do not show in the tensors' shapes. Saved runs store it, so a new
/// setting counts only where it is not at its default.
std::uint64_t spec_fingerprint(const ModelSpec& spec);

}  // namespace graft
