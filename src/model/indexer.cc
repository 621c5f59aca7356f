#include "model/indexer.h"

#include <algorithm>
#include <utility>

#include "backend/selection.h"
#include "ops/attention.h"

namespace graft {
namespace {

Index longest_sequence(const Batch& batch) {
  Index longest = 0;
  for (const Span& span : batch.spans) longest = std::max(longest, span.past + span.length);
  return longest;
}

// Leaves the groups' keys in the KV cache, if there is one, and fills `words`, if they are present.
void run_indexer(Pass& pass, const BlockContext& block, const AttentionSpec& spec, const Matrix& x,
                 const Matrix& words) {
  const IndexerSpec& indexer = spec.indexer;
  const Index width = indexer.heads * indexer.head_size;
  const Matrix projected = linear(pass, {x}, {&block[Role::IndexProjection]})[0].data;
  GroupedKeys grouped{projected.col_range(width, indexer.head_size), pass.batch.spans,
                      indexer.group};
  if (const BlockKvCache* cache = block.cache(pass)) {
    pass.run(Copy{.from = grouped.keys, .to = cache->index_keys, .to_rows = pass.batch.cache_rows});
    grouped.keys = cache->index_keys;
  }
  pass.run(PoolKeys{grouped, block[Role::IndexKeyNorm].weight.value, block.spec.norm.epsilon,
                    block.spec.norm.offset, block.spec.rope_frequencies[spec.rope],
                    spec.rope_magnitude});
  if (!words) return;
  const Value queries = norm(pass, Value{projected.col_range(0, width)},
                             block[Role::IndexQueryNorm], block.norm_settings());
  rope(pass, queries,
       {.table = block.rope_tables[spec.rope],
        .head_size = indexer.head_size,
        .magnitude = spec.rope_magnitude});
  pass.run(SelectGroups{grouped, queries.data, indexer.budget / indexer.group, words});
}

}  // namespace

KeySelection select_keys(Pass& pass, const BlockContext& block, const AttentionSpec& spec,
                         const Matrix& x) {
  const IndexerSpec& indexer = spec.indexer;
  if (indexer.heads == 0) return {};
  const Index longest = longest_sequence(pass.batch);
  const bool all_fit = longest / indexer.group <= indexer.budget / indexer.group;
  if (all_fit && block.cache(pass) == nullptr) return {};

  const Index count = ceil_div(longest, indexer.group * SelectGroups::kWordBits);
  const Matrix words = all_fit ? Matrix{} : pass.take(DType::F32, pass.batch.size(), count);
  const ArenaScope temporaries(pass.scratch);
  const bool recording = std::exchange(pass.recording, false);
  run_indexer(pass, block, spec, x, words);
  pass.recording = recording;
  if (all_fit) return {};
  return {reinterpret_cast<const std::uint32_t*>(words.data), count, indexer.group};
}

}  // namespace graft
