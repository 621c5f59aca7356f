#include "families/qwen4_ngrams.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <set>

#include "base/random.h"
#include "families/hybrid_decoder.h"
#include "platform/arithmetic.h"

namespace graft {
namespace {

constexpr std::size_t kMaxNgramBlocks = 16;
constexpr Index kMaxTableRows = std::numeric_limits<std::int32_t>::max();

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
NgramSpec read_sizes(const Config& config, const ModelSpec& spec) {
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

}  // namespace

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

void add_ngrams(const Config& config, ModelSpec& spec) {
  constexpr std::string_view kBlocks = "ple_layer_ids";
  constexpr std::string_view kBase = "ngram_vocab_size_base";
  const std::vector<Index> listed = config.integers(kBlocks);
  const std::set<Index> numbers(listed.begin(), listed.end());
  if (numbers.empty()) return;
  if (numbers.size() > kMaxNgramBlocks) {
    config.refuse(kBlocks, fmt::format("but at most {} blocks may have n-grams", kMaxNgramBlocks));
  }
  const NgramSpec common = read_sizes(config, spec);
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

}  // namespace graft
