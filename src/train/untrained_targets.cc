#include "train/untrained_targets.h"

#include <fmt/format.h>

#include <algorithm>

#include "adapters/token_rows.h"
#include "adapters/untrained_tokens.h"
#include "base/random.h"
#include "platform/arithmetic.h"
#include "platform/error.h"
#include "tokenizer/text_assets.h"
#include "weights/lazy_module.h"

namespace graft {
namespace {

// Each token takes a rank, and so a column as long as the vocabulary.
constexpr std::size_t kMaxTokenRows = 1024;

// Nearly every model has untrained spare tokens, so nearly every run looks for them in its data.
// This many rows take a tenth of a second, and a token that none of them has is too rare to learn.
constexpr std::int64_t kMaxRowsRead = 50'000;

// A row starts far from where it must be, and LoRA's learning rate is too low to get it there in a
// short run. Adam moves each value by about the rate, so a gain of spread / width moves a logit
// about equally in any model. On SmolLM2-135M, 30 steps end turns with anything from 512 to 8192.
constexpr double kRowGain = 2048;

std::optional<Tokenizer> readable_tokenizer(const Path& model) try {
  if (!has_tokenizer(model)) return std::nullopt;
  return load_text_assets(model).tokenizer;
} catch (const InputError&) {
  // Rows of token ids train without one.
  return std::nullopt;
}

// Those that are a target in the most rows come first, so the end of a turn does.
std::vector<TokenId> targets_among(std::vector<TokenId> tokens, const Dataset& data,
                                   Index vocabulary) {
  std::vector<std::int64_t> rows_with(vocabulary);
  std::vector<std::int64_t> last_row(vocabulary, -1);
  const std::int64_t stride = ceil_div(data.rows(), kMaxRowsRead);
  for (std::int64_t first = 0; first < data.rows(); first += stride) {
    // Not always the first of a stride, since kinds of rows may take turns.
    const std::uint64_t choices = std::min(stride, data.rows() - first);
    const std::int64_t row = first + static_cast<std::int64_t>(derive_key(0, first) % choices);
    for (const LabelledSequence& sequence : data.read(row)) {
      for (const TokenId label : sequence.labels) {
        if (label != kNoLabel && std::exchange(last_row[label], row) != row) ++rows_with[label];
      }
    }
  }
  std::erase_if(tokens, [&](TokenId id) { return rows_with[id] == 0; });
  std::ranges::stable_sort(tokens, std::greater(), [&](TokenId id) { return rows_with[id]; });
  return tokens;
}

std::string name_tokens(std::span<const TokenId> tokens, const Tokenizer& tokenizer) {
  constexpr std::size_t kMaxNamed = 4;
  std::vector<std::string> names;
  for (const TokenId id : tokens.first(std::min(tokens.size(), kMaxNamed))) {
    const std::string_view text = tokenizer.token(id);
    names.push_back(text.empty() ? fmt::format("token {}", id) : fmt::format("{:.100}", text));
  }
  const std::size_t rest = tokens.size() - names.size();
  return fmt::format("{}{}", fmt::join(names, ", "),
                     rest > 0 ? fmt::format(" and {} more", rest) : "");
}

}  // namespace

void adapt_untrained_targets(AdapterData& adapter, const ModelWeights& model, const Dataset& data,
                             std::optional<Tokenizer> tokenizer, Reporter& reporter) {
  const ModuleId id = model.modules().size() - 1;
  const ModuleSpec& head = model.modules()[id];
  const LoraPair& last = adapter.pairs.back();
  const std::vector<TokenId> selected = selected_tokens(last, model.modules()[last.module]);
  const auto saved = std::ranges::find(adapter.saved, id, &SavedModule::module);
  const bool replaces_head = saved != adapter.saved.end() && saved->weight;
  if ((last.module == id && selected.empty()) || (replaces_head && saved->trained)) return;
  if (!tokenizer) tokenizer = readable_tokenizer(model.path());
  if (!tokenizer) return;

  UntrainedTokens untrained = find_untrained_tokens(
      replaces_head ? LazyTensor::of(*saved->weight) : lazy_module(model.tensors(id)).weight,
      *tokenizer);
  for (const TokenId token : selected) std::erase(untrained.ids, token);
  if (untrained.ids.empty()) return;
  const std::vector<TokenId> wanted = targets_among(untrained.ids, data, head.out);
  if (wanted.empty()) return;
  if (selected.size() + wanted.size() > kMaxTokenRows) {
    fail_input(
        "the model never learnt to write {}, and an adapter trains at most {} single rows; use "
        "@method=full, or add {} to @targets",
        name_tokens(wanted, *tokenizer), kMaxTokenRows, head.name);
  }
  add_token_rows(adapter, model, wanted,
                 kRowGain * untrained.spread / static_cast<double>(head.in));
  reporter.notice(fmt::format("The model never learnt to write {}, so {} of {} {} trained too",
                              name_tokens(wanted, *tokenizer),
                              wanted.size() == 1 ? "its row" : "their rows", head.name,
                              wanted.size() == 1 ? "is" : "are"));
}

}  // namespace graft
