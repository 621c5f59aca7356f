#include "adapters/token_rows.h"

#include <algorithm>
#include <cmath>

#include "adapters/factors.h"

namespace graft {
namespace {

constexpr TokenId kFreeColumn = -1;

// Each column's token. Empty if a column has several.
std::vector<TokenId> tokens_of_columns(const StoredTensor& b) {
  std::vector<TokenId> tokens(b.row_length(), kFreeColumn);
  std::vector<float> row(tokens.size());
  for (TokenId id = 0; id < b.row_count(); ++id) {
    b.decode_rows(id, row);
    for (std::size_t column = 0; column < row.size(); ++column) {
      if (row[column] != 0 && std::exchange(tokens[column], id) != kFreeColumn) return {};
    }
  }
  return tokens;
}

}  // namespace

std::vector<TokenId> selected_tokens(const LoraPair& pair, const ModuleSpec& module) {
  // An outline has no values.
  if (module.role != Role::Head || pair.b.bytes.empty()) return {};
  std::vector<TokenId> tokens = tokens_of_columns(pair.b);
  std::erase(tokens, kFreeColumn);
  return tokens;
}

void add_token_rows(AdapterData& adapter, const ModelWeights& model,
                    std::span<const TokenId> tokens, double gain) {
  const ModuleId id = model.modules().size() - 1;
  const ModuleSpec& head = model.modules()[id];
  const LoraPair last = adapter.pairs.back();
  const bool extends = last.module == id;
  std::vector<TokenId> columns = extends ? tokens_of_columns(last.b) : std::vector<TokenId>();
  // The pair takes another's rank and alpha, even if columns stay free: llama.cpp's converter and
  // vLLM read one alpha for the whole adapter.
  const Index used = std::ssize(columns) - std::ranges::count(columns, kFreeColumn);
  const Index rank = std::max(last.rank(), used + std::ssize(tokens));
  columns.resize(rank, kFreeColumn);

  const auto store = std::make_shared<FactorStore>(adapter.storage);
  const std::span<float> a = store->zeros(rank * head.in);
  const std::span<float> b = store->zeros(head.out * rank);
  if (extends) {
    last.a.decode_rows(0, a.first(last.rank() * head.in));
    for (Index row = 0; row < head.out; ++row) {
      last.b.decode_rows(row, b.subspan(row * rank, last.rank()));
    }
    adapter.pairs.pop_back();
  }
  const double growth = static_cast<double>(rank) / static_cast<double>(last.rank());
  const LoraPair pair{id, StoredTensor::of(a, shape_of_a(head, rank)),
                      StoredTensor::of(b, shape_of_b(head, rank)),
                      last.alpha * (adapter.rslora ? std::sqrt(growth) : growth)};
  // A power of two is exact in bf16, and the same on every machine.
  const double scale = std::abs(adapter.scale(pair)) * kTokenRowRate;
  const double entry = scale > 0 ? std::exp2(std::round(std::log2(gain / scale))) : 1;
  for (const TokenId token : tokens) {
    const Index column = std::ranges::find(columns, kFreeColumn) - columns.begin();
    columns[column] = token;
    std::ranges::fill(a.subspan(column * head.in, head.in), 0.0F);
    b[token * rank + column] = static_cast<float>(entry);
  }
  adapter.pairs.push_back(pair);
  adapter.storage = store;
}

}  // namespace graft
