#include "weights/ngram_tensors.h"

#include <algorithm>

#include "platform/error.h"

namespace graft {
namespace {

void check_constants(TensorFinder& finder, const ModuleSpec& table, const ModelSpec& spec) {
  for (const auto& [name, values] : ngram_constants(table, spec)) {
    if (!finder.has(name)) continue;
    const RawTensor raw = finder.take(name);
    if (raw.type == "I64" && std::ranges::equal(raw.bytes, std::as_bytes(std::span(values))))
      continue;
    fail_input(
        "{}: tensor '{}' does not hold the I64 values that config.json implies; check that the "
        "config and the weights are of the same model",
        raw.source, raw.name);
  }
}

}  // namespace

std::vector<IntegerVector> ngram_constants(const ModuleSpec& table, const ModelSpec& spec) {
  const std::optional<NgramSpec>& ngrams = spec.blocks.at(table.block).ngrams;
  if (!ngrams) return {};
  const std::string owner = table.name.substr(0, table.name.rfind('.'));
  return {{owner + ".layer_multipliers", ngrams->multipliers},
          {owner + ".ngram_heads_offsets", ngrams->offsets},
          {owner + ".ngram_heads_vocab_sizes", ngrams->sizes}};
}

ModuleTensors take_ngram_table(TensorFinder& finder, const ModuleSpec& table,
                               const ModelSpec& spec) {
  check_constants(finder, table, spec);
  const std::string scale_name = table.name + ".weight_scale";
  std::optional<RawTensor> scale;
  if (finder.has(scale_name)) scale = finder.take(scale_name);
  const bool whole = finder.has(table.weight_name());

  std::vector<StoredTensor> shards;
  for (Index left = table.in; left > 0; left -= shards.back().row_count()) {
    const RawTensor raw =
        finder.take(whole ? table.weight_name() : ngram_shard_name(table, std::ssize(shards)));
    const Index rows = whole || raw.shape.empty() ? left : std::clamp<Index>(raw.shape[0], 1, left);
    finder.check_shape(raw.name, raw.shape, {rows, table.out});
    shards.push_back(scale ? fp8_with_one_scale(raw, *scale) : raw.as_floats());
  }
  if (whole) return {shards.front()};
  const DType type = shards.front().type;
  return {.weight = {type, table.weight_shape()}, .parts = std::move(shards)};
}

}  // namespace graft
