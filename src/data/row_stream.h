#pragma once

#include "base/function_ref.h"
#include "data/row_encoder.h"

namespace graft {

using RowSink = FunctionRef<void(EncodedRow& row)>;

/// Both tokenise the data on several threads, a slice at a time, and hand its rows to `keep` in
/// order. `chat`, `reporter` and `keep` are called on the caller's thread only. The second hands
/// over bad and blank rows too, each with its question's error.
RowCounts stream_training_rows(const DataSettings& settings, const ChatFormatSource& chat,
                               Reporter& reporter, RowSink keep);
void stream_generation_rows(const DataSettings& settings, const ChatFormatSource& chat,
                            Reporter& reporter, RowSink keep);

}  // namespace graft
