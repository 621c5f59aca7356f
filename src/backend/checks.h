#pragma once

// What backend/operations.h asks of each operation's arguments: shapes, types, layouts and index
// ranges. A backend relies on all of it. A check throws Error for a breach, allocates nothing
// otherwise, and reads the spans but never a matrix's memory.

#include "backend/operations.h"

namespace graft {

void check(const Matmul& op, DType compute);
void check(const LowRankUpdates& op, DType compute);
void check(const Copy& op, DType compute);
void check(const Fill& op, DType compute);
void check(const ColumnSums& op, DType compute);
void check(const Norm& op, DType compute);
void check(const NormBackward& op, DType compute);
void check(const RopeTable& op, DType compute);
void check(const Rope& op, DType compute);
void check(const Attention& op, DType compute);
void check(const AttentionBackward& op, DType compute);
void check(const Activation& op, DType compute);
void check(const ActivationBackward& op, DType compute);
void check(const Dropout& op, DType compute);
void check(const FoldLogits& op, DType compute);
void check(const FinishLogprobs& op, DType compute);
void check(const LogitGradient& op, DType compute);
void check(const SumSquares& op, DType compute);
void check(const Update& op, DType compute);

}  // namespace graft
