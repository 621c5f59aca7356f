#include "data/token_rows.h"

#include <cmath>
#include <limits>
#include <utility>

#include "base/json.h"
#include "chat/chat_messages.h"
#include "chat/conversation/turn_masks.h"
#include "platform/error.h"

namespace graft {
namespace {

using Numbers = std::vector<TokenId>;

/// None for a field that is absent.
Numbers numbers_in(const NamedValue& field, bool takes_truth_values = false) {
  if (!field) return {};
  const Json list = unwrap_json(std::move(*field.value), field.name);
  if (!list.is_array() && !list.is_null()) {
    fail_input("`{}` must be a list of numbers, not {}", field.name, list.type_name());
  }
  Numbers numbers;
  numbers.reserve(list.size());
  for (const Json& item : list) {
    double number = item.is_number() ? item.get<double>() : 0.5;
    if (item.is_boolean() && takes_truth_values) number = item == true ? 1 : 0;
    if (std::abs(number) > std::numeric_limits<TokenId>::max()) {
      fail_input("`{}` holds {}, which is beyond any vocabulary", field.name, dump_json(item));
    }
    if (static_cast<TokenId>(number) != number) {
      fail_input("`{}` must hold whole numbers, not {:.40}", field.name, dump_json(item));
    }
    numbers.push_back(static_cast<TokenId>(number));
  }
  return numbers;
}

Numbers numbers_beside(const Numbers& tokens, const NamedValue& field, bool is_mask) {
  const bool is_absent = !field || (field.value->is_string() && is_blank(*field.value));
  Numbers numbers = numbers_in(field, is_mask);
  if (!is_absent && numbers.size() != tokens.size()) {
    fail_input("`{}` has {} entries and `input_ids` has {}; they must be equally long", field.name,
               numbers.size(), tokens.size());
  }
  return numbers;
}

Numbers read_labels(const Numbers& tokens, FieldSet& fields) {
  Numbers labels = numbers_beside(tokens, fields.take(fields.find("labels")), false);
  if (labels.empty()) labels = tokens;
  while (const NamedValue field = fields.take(Meaning::Weight)) {
    const Numbers mask = numbers_beside(tokens, field, true);
    for (std::size_t i = 0; i < mask.size(); ++i) {
      if (mask[i] == 0) labels[i] = kNoLabel;
      if (mask[i] != 0 && mask[i] != 1) {
        fail_input("`{}` must hold 0 or 1, not {}", field.name, mask[i]);
      }
    }
  }
  return labels;
}

/// Where `seq_lengths` says that sequences begin. Any padding is on the right.
std::vector<bool> listed_starts(const NamedValue& field, const Numbers& padding, std::size_t size) {
  std::vector<bool> starts(size);
  const Numbers lengths = numbers_in(field);
  std::size_t total = 0;
  for (const TokenId length : lengths) {
    if (length < 0) fail_input("`{}` holds {}, which is no length", field.name, length);
    if (total < size) starts[total] = true;
    total += length;
  }
  std::size_t unpadded = size;
  while (!padding.empty() && unpadded > 0 && padding[unpadded - 1] == 0) --unpadded;
  if (!lengths.empty() && (total < unpadded || total > size)) {
    fail_input("`{}` adds up to {}, but `input_ids` has {} tokens", field.name, total, unpadded);
  }
  return starts;
}

}  // namespace

std::vector<LabelledSequence> read_token_row(FieldSet& fields, RowUse use) {
  const Numbers tokens = numbers_in(fields.take(Meaning::Tokens));
  const Numbers labels = use == RowUse::Training ? read_labels(tokens, fields) : tokens;
  // LlamaFactory and Axolotl number the sequences of a packed row in this mask.
  const Numbers padding = numbers_beside(tokens, fields.take(Meaning::Padding), true);
  const Numbers positions = numbers_beside(tokens, fields.take(Meaning::Positions), false);
  const std::vector<bool> starts =
      listed_starts(fields.take(Meaning::Lengths), padding, tokens.size());
  std::vector<LabelledSequence> sequences;
  TokenId group = 0;
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    const TokenId own_group = padding.empty() ? 1 : padding[i];
    if (own_group < 0) fail_input("`attention_mask` must not hold {}", own_group);
    if (own_group == 0) continue;
    if (std::exchange(group, own_group) != own_group || starts[i] ||
        (!positions.empty() && positions[i] == 0)) {
      sequences.emplace_back();
    }
    LabelledSequence& sequence = sequences.back();
    if (!positions.empty() && positions[i] != std::ssize(sequence.tokens)) {
      fail_input(
          "`position_ids` must count from 0 in each sequence, but entry {} is {}. To count the "
          "positions anew, add @ignore-fields=position_ids",
          i + 1, positions[i]);
    }
    sequence.tokens.push_back(tokens[i]);
    sequence.labels.push_back(labels[i]);
  }
  return sequences;
}

std::vector<TextSegment> read_segments(const NamedValue& segments, FieldAudit& audit) {
  std::vector<TextSegment> result;
  for (Json& segment : unwrap_json(std::move(*segments.value), segments.name)) {
    if (!segment.contains("text") || !segment.contains("label") || segment["text"].is_null() ||
        segment["label"].is_null()) {
      fail_input("each of `{}` needs `text` and a true or false `label`", segments.name);
    }
    result.push_back(
        {text_of(segment["text"], "text"), read_switch({"label", {}, &segment["label"]}, audit)});
    segment["text"] = segment["label"] = nullptr;
    FieldSet(segment, part_names(), audit).finish();
  }
  return result;
}

}  // namespace graft
