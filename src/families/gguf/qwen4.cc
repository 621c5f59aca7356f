// How GGUF holds Qwen4. llama.cpp knows only its experimental kind.
#include <algorithm>

#include "families/gguf/qwen_rules.h"
#include "families/qwen4_ngrams.h"
#include "platform/arithmetic.h"

namespace graft {
namespace {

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
  in.set_size("hc_count", in.size("hyper_connection.count"));
  in.set_size("hc_lowrank", in.size("hyper_connection.low_rank"));
}

// llama.cpp has it built in.
void read_output_gate(GgufReading& in) { in.set_text("output_gate_type", "sigmoid"); }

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
  in.set_size("indexer_n_heads", in.size("attention.indexer.head_count"));
  in.set_size("indexer_kv_heads", 1);
  in.set_size("indexer_head_dim", in.size("attention.indexer.key_length"));
  in.set_size("indexer_budget", in.size("attention.indexer.top_k"));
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
  in.set_size("indexer_compress_ratio", group);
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
  in.set_size("ngram_vocab_size_base", sizes[0]);
  in.set_size("make_ngram_vocab_size_divisible_by",
              stored == round_up(rows, kUsualTableMultiple) ? kUsualTableMultiple : stored);
}

// A config's first end token is the n-grams'.
void read_end_token(GgufReading& in) {
  std::vector<Index> tokens{in.size("ple.eos_token_id")};
  const Index tokenizers = in.file().integer("tokenizer.ggml.eos_token_id", tokens[0]);
  if (tokenizers == tokens[0]) return in.set_size("eos_token_id", tokens[0]);
  tokens.push_back(tokenizers);
  in.set_sizes("eos_token_id", tokens);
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
  in.set_sizes("ple_layer_ids", {blocks[0] + 1});
  in.set_size("ngram_size", length);
  in.set_size("heads_per_ngram", heads);
  in.set_size("ple_conv_kernel_size", in.size("ple.conv_kernel"));
  in.set_size("ple_embed_dim", (length - 1) * heads * in.size(kRowWidth));
  // It stands in for an image's tokens.
  in.has("ple.image_token_id");
  read_end_token(in);
  read_table_sizes(in, (length - 1) * heads);
  const std::vector<std::int64_t> multipliers = read_numbers(in, kMultipliers, length);
  const Index vocabulary = in.file().get("token_embd.weight").shape.front();
  if (multipliers != seeded_multipliers(kUsualNgramSeed, length, vocabulary)) {
    in.set_sizes(kNgramMultipliersKey, multipliers);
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

}  // namespace

extern const GgufFamily kQwen4ExpGguf = qwen4_gguf();

}  // namespace graft
