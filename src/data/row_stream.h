#pragma once

#include "base/function_ref.h"
#include "chat/conversation/field_set.h"
#include "data/row_encoder.h"

namespace graft {

/// Tokenises the data on several threads, a slice at a time, and hands its rows to `keep` in order.
/// `chat_source`, `reporter` and `keep` are called on the caller's thread only. Generation hands
/// over bad and blank rows too, each with its question's error.
RowCounts stream_rows(const DataSettings& settings, RowUse use, const ChatFormatSource& chat_source,
                      Reporter& reporter, FunctionRef<void(EncodedRow&)> keep);

}  // namespace graft
