// Qwen4: Qwen3.5 with several residual streams, and an indexer that picks attention's keys. The
// kinds with experts may also have hashed n-gram embeddings.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "base/random.h"
#include "families/config.h"
#include "families/gguf/expert_rules.h"
#include "families/hybrid_decoder.h"
#include "families/model_spec.h"
#include "platform/arithmetic.h"

namespace graft {
namespace {

constexpr Index kMaxStreams = 64;
constexpr Index kMaxIndexHeads = 1024;

constexpr ModuleNames kNames = kHybridNames.with({
    {Role::NgramEmbedding, "ple.ple_embedding.ngram_embedding"},
    {Role::NgramKey, "ple.key_proj"},
    {Role::NgramValue, "ple.value_proj"},
    {Role::NgramKeyNorm, "ple.norm_key"},
    {Role::NgramQueryNorm, "ple.norm_query"},
    {Role::NgramConvolutionNorm, "ple.norm_conv"},
    {Role::NgramConvolution, "ple.conv1d"},
    {Role::MixerNorm, "attn_hyper_connection.hc_norm"},
    {Role::MixerStreamsDown, "attn_hyper_connection.input_mix_weight_down"},
    {Role::MixerStreamsUp, "attn_hyper_connection.input_mix_weight_up"},
    {Role::MixerStreamsWrite, "attn_hyper_connection.block_inject_weight"},
    {Role::IndexProjection, "self_attn.indexer.index_qk_proj"},
    {Role::IndexQueryNorm, "self_attn.indexer.q_layernorm"},
    {Role::IndexKeyNorm, "self_attn.indexer.k_layernorm"},
    {Role::FeedForwardNorm, "mlp_hyper_connection.hc_norm"},
    {Role::FeedForwardStreamsDown, "mlp_hyper_connection.input_mix_weight_down"},
    {Role::FeedForwardStreamsUp, "mlp_hyper_connection.input_mix_weight_up"},
    {Role::FeedForwardStreamsWrite, "mlp_hyper_connection.block_inject_weight"},
    {Role::FinalNorm, "hyper_connection_mixer.hc_norm"},
    {Role::FinalStreamsDown, "hyper_connection_mixer.input_mix_weight_down"},
    {Role::FinalStreamsUp, "hyper_connection_mixer.input_mix_weight_up"},
});

// A default of 0 makes its key required.
IndexerSpec read_indexer(const Config& config, const IndexerSpec& defaults, Index rope_columns) {
  const auto size = [&](std::string_view key, Index fallback, Index limit) {
    if (fallback == 0 && !config.has(key)) config.refuse(key, "but indexed attention needs it");
    return config.size(key, fallback, limit);
  };
  require_setting(config, "indexer_kv_heads", "1");
  const IndexerSpec indexer{
      .heads = size("indexer_n_heads", defaults.heads, kMaxIndexHeads),
      .head_size = size("indexer_head_dim", defaults.head_size, kMaxHeadSize),
      .budget = size("indexer_budget", defaults.budget, Config::kMaxSize),
      .group = size("indexer_compress_ratio", defaults.group, Config::kMaxSize)};
  if (indexer.budget % indexer.group != 0) {
    config.refuse("indexer_budget", fmt::format("but it must be a multiple of "
                                                "indexer_compress_ratio, which is {}",
                                                indexer.group));
  }
  if (indexer.head_size < rope_columns) {
    config.refuse("indexer_head_dim", fmt::format("but RoPE rotates {} columns", rope_columns));
  }
  return indexer;
}

GatedDeltaNetSpec read_gated_delta_rule(const Config& config) {
  constexpr std::string_view kGate = "output_gate_type";
  GatedDeltaNetSpec delta = read_delta_rule(config);
  const std::string_view key = config.is_set(kGate) ? kGate : "hidden_act";
  const std::string name = config.text(key, "silu");
  if (name != "silu" && name != "sigmoid") {
    config.refuse(key, "but this family's Gated DeltaNet uses silu or sigmoid");
  }
  delta.gate_function = name == "silu" ? Nonlinearity::Silu : Nonlinearity::Sigmoid;
  return delta;
}

// The hashed n-gram embeddings, which configs call PLE.
constexpr std::size_t kMaxNgramBlocks = 16;
constexpr Index kMaxTableRows = std::numeric_limits<std::int32_t>::max();
constexpr Index kMaxNgramLength = 8;
constexpr Index kMaxNgramHeads = 64;

// transformers' defaults.
constexpr Index kUsualNgramSeed = 1234;
constexpr Index kUsualTableMultiple = 128;

// Not transformers' key: the multipliers themselves, for a file that does not tell their seed.
constexpr std::string_view kNgramMultipliersKey = "ple_layer_multipliers";

// Each hash of each block has the next prime as its number of rows.
Index next_prime(Index after) {
  const auto is_prime = [](Index number) {
    for (Index divisor = 2; divisor * divisor <= number; ++divisor) {
      if (number % divisor == 0) return false;
    }
    return number > 1;
  };
  Index number = after + 1;
  while (!is_prime(number)) ++number;
  return number;
}

// Odd numbers from SplitMix64, small enough that a token's product fits 63 bits.
std::vector<std::int64_t> seeded_multipliers(std::uint64_t seed, Index length, Index vocabulary) {
  const std::uint64_t bound =
      std::numeric_limits<std::int64_t>::max() / std::max<Index>(vocabulary, 1) / 2;
  std::vector<std::int64_t> multipliers(length);
  for (std::size_t i = 0; i < multipliers.size(); ++i) {
    const std::uint64_t drawn = scramble(seed + (i + 2) * kGoldenGamma);
    multipliers[i] = static_cast<std::int64_t>(2 * (drawn % bound) + 1);
  }
  return multipliers;
}

// `ordinal` counts the earlier blocks with n-grams.
std::vector<std::int64_t> read_multipliers(const Config& config, Index length, Index vocabulary,
                                           Index ordinal) {
  if (config.has(kNgramMultipliersKey)) {
    std::vector<std::int64_t> stated = config.integers(kNgramMultipliersKey);
    if (std::ssize(stated) != length || ordinal > 0) {
      config.refuse(kNgramMultipliersKey,
                    fmt::format("but it must hold {} numbers, for a single block", length));
    }
    return stated;
  }
  constexpr std::uint64_t kSeedStep = 10007;
  const std::uint64_t seed = static_cast<std::uint64_t>(config.integer("seed", kUsualNgramSeed)) +
                             kSeedStep * static_cast<std::uint64_t>(ordinal);
  return seeded_multipliers(seed, length, vocabulary);
}

// What all blocks' n-grams share.
NgramSpec read_ngram_sizes(const Config& config, const ModelSpec& spec) {
  NgramSpec ngrams{.length = config.size("ngram_size", 3, kMaxNgramLength),
                   .heads = config.size("heads_per_ngram", 8, kMaxNgramHeads),
                   .taps = config.size("ple_conv_kernel_size", 4, kMaxTaps)};
  if (ngrams.length < 2) config.refuse("ngram_size", "but an n-gram has at least 2 tokens");
  const Index hashes = (ngrams.length - 1) * ngrams.heads;
  const Index width = config.size("ple_embed_dim", spec.hidden);
  if (width % hashes != 0) {
    config.refuse(
        "ple_embed_dim",
        fmt::format("and {} columns cannot be shared evenly by {} hashes", width, hashes));
  }
  ngrams.width = width / hashes;
  const std::vector<Index> end_tokens = config.integers("eos_token_id");
  if (end_tokens.empty() || end_tokens[0] < 0 || end_tokens[0] > Config::kMaxSize) {
    config.refuse("eos_token_id", "but n-grams need a token to restart after");
  }
  ngrams.end_token = end_tokens[0];
  return ngrams;
}

// Gives n-grams to the blocks that `ple_layer_ids` names.
void add_ngrams(const Config& config, ModelSpec& spec) {
  constexpr std::string_view kBlocks = "ple_layer_ids";
  constexpr std::string_view kBase = "ngram_vocab_size_base";
  const std::vector<Index> listed = config.integers(kBlocks);
  const std::set<Index> numbers(listed.begin(), listed.end());
  if (numbers.empty()) return;
  if (numbers.size() > kMaxNgramBlocks) {
    config.refuse(kBlocks, fmt::format("but at most {} blocks may have n-grams", kMaxNgramBlocks));
  }
  const NgramSpec common = read_ngram_sizes(config, spec);
  Index prime = config.size(kBase, 20'000'000) - 1;
  Index ordinal = 0;
  for (const Index number : numbers) {
    if (number < 1 || number > std::ssize(spec.blocks) ||
        !std::holds_alternative<GatedDeltaNetSpec>(spec.blocks[number - 1].mixer)) {
      config.refuse(
          kBlocks,
          fmt::format("but layer {}, counted from 1, is no linear_attention layer", number));
    }
    NgramSpec& ngrams = spec.blocks[number - 1].ngrams.emplace(common);
    ngrams.multipliers = read_multipliers(config, ngrams.length, spec.vocabulary, ordinal++);
    const Index multiple = config.size("make_ngram_vocab_size_divisible_by", kUsualTableMultiple);
    Index rows = 0;
    for (Index hash = 0; hash < (ngrams.length - 1) * ngrams.heads; ++hash) {
      prime = next_prime(prime);
      ngrams.offsets.push_back(rows);
      ngrams.sizes.push_back(prime);
      rows += prime;
      ngrams.table_rows = round_up(rows, multiple);
      if (ngrams.table_rows > kMaxTableRows) {
        config.refuse(kBase, fmt::format("but a table may have at most {} rows", kMaxTableRows));
      }
    }
  }
}

ModelSpec read_blocks(const Config& config, const IndexerSpec& defaults) {
  RotaryTraits traits = read_hybrid_traits(config);
  traits.vocabulary = 248320;
  traits.width = 12288;
  traits.blocks = 40;
  traits.rope.rotary_fraction = 1;
  ModelSpec spec = read_hybrid_decoder(config, traits, read_gated_delta_rule(config),
                                       {kFullAttention, "indexed_attention"});
  spec.streams = {.count = config.size("hc_count", 4, kMaxStreams),
                  .rank = config.size("hc_lowrank", 320)};
  if (spec.streams.count < 2) config.refuse("hc_count", "but there must be at least 2 streams");
  if (spec.long_rope.trained_length > 0) {
    config.refuse(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters",
                  "but the indexer cannot follow LongRoPE");
  }
  const Index head_size = read_attention(config, traits).head_size;
  const RopeSpec rope = read_rope(config, traits.rope, head_size, spec.max_positions);
  for (BlockSpec& block : spec.blocks) {
    auto* attention = std::get_if<AttentionSpec>(&block.mixer);
    if (attention == nullptr) continue;
    attention->indexer = read_indexer(config, defaults, 2 * std::ssize(rope.frequencies));
    // The indexer's heads may be wider, so RoPE's factor stays on the columns, even if all rotate.
    attention->scale = static_cast<float>(1 / std::sqrt(head_size));
    attention->rope_magnitude = static_cast<float>(rope.magnitude);
  }
  return spec;
}

ModelSpec read_with_experts(const Config& config, const IndexerSpec& defaults) {
  require_setting(config, "decoder_sparse_step", "1");
  require_setting(config, "mlp_only_layers", "[]");
  ModelSpec spec = read_blocks(config, defaults);
  const QwenExpertsTraits experts{
      .experts = 512, .chosen = 10, .width = 512, .shared_width = 512, .renormalize = true};
  add_experts(spec, read_qwen_experts(config, experts));
  add_ngrams(config, spec);
  return spec;
}

ModelSpec read_dense_spec(const Config& config) {
  require_setting(config, "ple_layer_ids", "[]");
  return read_blocks(config, {.heads = 16, .head_size = 256, .budget = 2048, .group = 4});
}

ModelSpec read_experts_spec(const Config& config) {
  return read_with_experts(config, {.heads = 4, .head_size = 256, .budget = 2048, .group = 4});
}

ModelSpec read_experimental_spec(const Config& config) {
  return read_with_experts(config, {.group = 0});
}

// How GGUF holds Qwen4. llama.cpp knows only its experimental kind.

constexpr std::string_view kArchitecture = "qwen4exp";
constexpr std::string_view kTable = "per_layer_token_embd";
constexpr std::string_view kGroupSizes = "attention.compress_ratios";
constexpr std::string_view kMultipliers = "ple.layer_multipliers";
constexpr std::string_view kOffsets = "ple.head_offsets";
constexpr std::string_view kTableSizes = "ple.head_vocab_sizes";
constexpr std::string_view kRowWidth = "embedding_length_per_layer_input";

void write_streams(GgufWriting& out) {
  out.set_size("hyper_connection.count", out.spec.streams.count);
  out.set_size("hyper_connection.low_rank", out.spec.streams.rank);
}

void read_streams(GgufReading& in) {
  in.set("hc_count", in.size("hyper_connection.count"));
  in.set("hc_lowrank", in.size("hyper_connection.low_rank"));
}

// llama.cpp has it built in.
void read_output_gate(GgufReading& in) { in.set("output_gate_type", "sigmoid"); }

void write_indexer(GgufWriting& out) {
  const IndexerSpec& indexer = out.attention().indexer;
  out.set_size("attention.indexer.head_count", indexer.heads);
  out.set_size("attention.indexer.key_length", indexer.head_size);
  out.set_size("attention.indexer.top_k", indexer.budget);
  std::vector<Index> groups;
  for (const BlockSpec& block : out.spec.blocks) {
    groups.push_back(std::holds_alternative<AttentionSpec>(block.mixer) ? indexer.group : 0);
  }
  out.set(kGroupSizes, GgufValue::array(GgufType::I32, groups));
  if (indexer.group == 1) {
    out.warnings.emplace_back(
        "llama.cpp loads only models whose 'indexer_compress_ratio' is above 1");
  }
}

void read_indexer(GgufReading& in) {
  in.set("indexer_n_heads", in.size("attention.indexer.head_count"));
  in.set("indexer_kv_heads", 1);
  in.set("indexer_head_dim", in.size("attention.indexer.key_length"));
  in.set("indexer_budget", in.size("attention.indexer.top_k"));
  const std::vector<Index> groups = in.per_block(kGroupSizes, 0);
  Index group = 0;
  for (std::size_t block = 0; block < groups.size(); ++block) {
    if (!in.file().contains(fmt::format("blk.{}.attn_output.weight", block))) continue;
    if (groups[block] == 0 || (group != 0 && groups[block] != group)) {
      in.refuse(kGroupSizes,
                "but all blocks with attention need one ratio above 0. llama.cpp's converter loses "
                "it under transformers 5.27; convert the model with graft export");
    }
    group = groups[block];
  }
  in.set("indexer_compress_ratio", group);
}

void write_ngrams(GgufWriting& out) {
  const std::vector<BlockSpec>& blocks = out.spec.blocks;
  const auto has_ngrams = [](const BlockSpec& block) { return block.ngrams.has_value(); };
  const auto block = std::ranges::find_if(blocks, has_ngrams);
  if (block == blocks.end()) return;
  if (std::any_of(block + 1, blocks.end(), has_ngrams)) {
    out.config.refuse(
        "ple_layer_ids",
        spell_options("but a GGUF file holds one layer's n-grams; export it with @format=hf"));
  }
  const NgramSpec& ngrams = *block->ngrams;
  out.set("ple.layers", GgufValue::array(GgufType::I32, {block - blocks.begin()}));
  out.set_size("ple.ngram_size", ngrams.length);
  out.set_size("ple.heads_per_ngram", ngrams.heads);
  out.set_size("ple.conv_kernel", ngrams.taps);
  out.set_size("ple.eos_token_id", ngrams.end_token);
  out.set_size(kRowWidth, ngrams.width);
  out.set(kMultipliers, GgufValue::array(GgufType::U64, ngrams.multipliers));
  out.set(kOffsets, GgufValue::array(GgufType::U64, ngrams.offsets));
  out.set(kTableSizes, GgufValue::array(GgufType::U64, ngrams.sizes));
}

// `count` numbers of any size.
std::vector<std::int64_t> read_numbers(GgufReading& in, std::string_view key, Index count) {
  in.has(key);
  const auto numbers = in.file().integers(fmt::format("{}.{}", kArchitecture, key));
  if (std::ssize(numbers) != count) in.refuse(key, fmt::format("but must be {} numbers", count));
  return {numbers.begin(), numbers.end()};
}

// A config has only the first hash's size, and what the whole is padded to.
void read_table_sizes(GgufReading& in, Index hashes) {
  const std::vector<Index> sizes = in.sizes(kTableSizes);
  if (std::ssize(sizes) != hashes) {
    in.refuse(kTableSizes, fmt::format("but must be {} numbers", hashes));
  }
  const std::vector<Index> offsets = read_numbers(in, kOffsets, hashes);
  Index rows = 0;
  for (Index hash = 0; hash < hashes; ++hash) {
    if (sizes[hash] != next_prime(hash == 0 ? sizes[0] - 1 : sizes[hash - 1])) {
      in.refuse(kTableSizes, "but must be consecutive primes");
    }
    if (offsets[hash] != rows) in.refuse(kOffsets, "but each head must follow the one before it");
    rows += sizes[hash];
  }
  const std::string table = fmt::format("{}.weight", kTable);
  if (!in.file().contains(table)) {
    in.refuse("ple.layers", fmt::format("but the file lacks '{}'; convert the model without "
                                        "--no-ple",
                                        table));
  }
  const Index stored = in.file().get(table).shape.front();
  in.set("ngram_vocab_size_base", sizes[0]);
  in.set("make_ngram_vocab_size_divisible_by",
         stored == round_up(rows, kUsualTableMultiple) ? kUsualTableMultiple : stored);
}

// A config's first end token is the n-grams'.
void read_end_token(GgufReading& in) {
  std::vector<Index> tokens{in.size("ple.eos_token_id")};
  const Index tokenizers = in.file().integer("tokenizer.ggml.eos_token_id", tokens[0]);
  if (tokenizers == tokens[0]) return in.set("eos_token_id", tokens[0]);
  tokens.push_back(tokenizers);
  in.set("eos_token_id", tokens);
}

void read_ngrams(GgufReading& in) {
  const std::vector<Index> blocks = in.sizes("ple.layers");
  if (blocks.empty()) return;
  if (blocks.size() > 1) in.refuse("ple.layers", "but a GGUF file holds one layer's n-grams");
  const Index length = in.size("ple.ngram_size");
  const Index heads = in.size("ple.heads_per_ngram");
  if (length < 2 || length > kMaxNgramLength) {
    in.refuse("ple.ngram_size", fmt::format("but must be from 2 to {}", kMaxNgramLength));
  }
  if (heads < 1 || heads > kMaxNgramHeads) {
    in.refuse("ple.heads_per_ngram", fmt::format("but must be from 1 to {}", kMaxNgramHeads));
  }
  in.set("ple_layer_ids", std::vector{blocks[0] + 1});
  in.set("ngram_size", length);
  in.set("heads_per_ngram", heads);
  in.set("ple_conv_kernel_size", in.size("ple.conv_kernel"));
  in.set("ple_embed_dim", (length - 1) * heads * in.size(kRowWidth));
  // It stands in for an image's tokens.
  in.has("ple.image_token_id");
  read_end_token(in);
  read_table_sizes(in, (length - 1) * heads);
  const std::vector<std::int64_t> multipliers = read_numbers(in, kMultipliers, length);
  const Index vocabulary = in.file().get("token_embd.weight").shape.front();
  if (multipliers != seeded_multipliers(kUsualNgramSeed, length, vocabulary)) {
    in.set(kNgramMultipliersKey, multipliers);
  }
}

void adjust(const ModelSpec& spec, const ModuleSpec& module, GgufPlace& place) {
  if (module.role == Role::NgramEmbedding) {
    place.name = place.pieces[0].name = kTable;
  } else if (module.role == Role::NgramConvolution) {
    place.stays_f32 = false;
  } else if (module.role == Role::IndexProjection) {
    const IndexerSpec& indexer = std::get<AttentionSpec>(spec.blocks[module.block].mixer).indexer;
    place.split("indexer.q_proj", indexer.heads * indexer.head_size, "indexer.k_proj");
  }
}

GgufFamily qwen4_gguf() {
  GgufFamily family = qwen35_gguf(kArchitecture, "qwen4_exp_text", "Qwen4ExpForCausalLM", true);
  family.rules.insert(family.rules.end(), {{write_streams, read_streams},
                                           {nullptr, read_output_gate},
                                           {write_indexer, read_indexer},
                                           {write_ngrams, read_ngrams}});
  family.names = {{Role::NgramKey, "ple_key"},
                  {Role::NgramValue, "ple_value"},
                  {Role::NgramKeyNorm, "ple_norm_key"},
                  {Role::NgramQueryNorm, "ple_norm_query"},
                  {Role::NgramConvolutionNorm, "ple_norm_conv"},
                  {Role::NgramConvolution, "ple_conv1d"},
                  {Role::MixerNorm, "hc_attn_norm"},
                  {Role::MixerStreamsDown, "hc_attn_down"},
                  {Role::MixerStreamsUp, "hc_attn_up"},
                  {Role::MixerStreamsWrite, "hc_attn_inject"},
                  {Role::IndexProjection, "indexer.qk_proj"},
                  {Role::IndexQueryNorm, "indexer.q_norm"},
                  {Role::IndexKeyNorm, "indexer.k_norm"},
                  {Role::FeedForwardNorm, "hc_ffn_norm"},
                  {Role::FeedForwardStreamsDown, "hc_ffn_down"},
                  {Role::FeedForwardStreamsUp, "hc_ffn_up"},
                  {Role::FeedForwardStreamsWrite, "hc_ffn_inject"},
                  {Role::FinalNorm, "output_hc_norm"},
                  {Role::FinalStreamsDown, "output_hc_down"},
                  {Role::FinalStreamsUp, "output_hc_up"}};
  family.joins = {
      {"hc_attn_down_inject", Role::MixerStreamsDown, Role::MixerStreamsWrite},
      {"hc_ffn_down_inject", Role::FeedForwardStreamsDown, Role::FeedForwardStreamsWrite},
      {"attn_qkv_gate", Role::DeltaInput, Role::DeltaGate},
      {"ssm_beta_alpha", Role::DeltaStrength, Role::DeltaDecay}};
  family.adjust = adjust;
  return family;
}

const GgufFamily kGguf = qwen4_gguf();

}  // namespace

extern const Family kQwen4{read_dense_spec, kNames};
extern const Family kQwen4Moe{read_experts_spec, kNames};
extern const Family kQwen4Exp{read_experimental_spec, kNames, &kGguf};

}  // namespace graft
