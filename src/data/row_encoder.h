#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "data/dataset.h"

namespace graft {

struct PlainRow;

/// One row of a file as tokens.
struct EncodedRow {
  /// Its place among all the file's rows, from 0.
  std::int64_t index = 0;
  /// None if nothing in the row is left to train.
  std::vector<LabelledSequence> sequences;
  /// The sequences are the pieces of a long text, and each counts as a row.
  bool split = false;
  /// Trained tokens that were kept, and that `max_length` cut off.
  std::int64_t targets = 0;
  std::int64_t lost_targets = 0;
  /// None for text and tokens.
  std::vector<TrainedTurn> turns;
  /// For generation.
  Question question;
  std::vector<std::string_view> caveats;
  /// Messages' fields that neither Graft nor the template reads.
  std::vector<std::string> unused_fields;
  PromptHabits habits;
  bool templated = false;
  bool declined_system = false;
};

/// `chat` may be null for a row of token ids. Both use up the row's content, and throw
/// InputError for a bad row.
EncodedRow encode_for_training(PlainRow& row, const DataSettings& settings, const ChatFormat* chat);
EncodedRow encode_for_generation(PlainRow& row, const DataSettings& settings,
                                 const ChatFormat* chat);

std::int64_t count_targets(const LabelledSequence& sequence);

}  // namespace graft
