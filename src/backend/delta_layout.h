#pragma once

#include "backend/recurrence.h"
#include "platform/arithmetic.h"

namespace graft {

/// How a GPU cuts up the gated delta rule, and the bytes of what its kernels hand on.
struct DeltaLayout {
  /// Of a square, which is what a warp multiplies at a time.
  static constexpr int kSide = 16;
  static constexpr int kChunk = 2 * kSide;
  /// Heads of this size in bf16 have kernels of their own.
  static constexpr int kTunedSize = 128;
  /// Of one bf16 part of a square.
  static constexpr int kPartBytes = 2 * kSide * kSide;
  /// This many parts hold every bit of an f32.
  static constexpr int kAllParts = 3;
  static constexpr int kTermsBytes = 10 << 10;

  bool tuned;
  int key_squares;
  int value_squares;

  static constexpr DeltaLayout of(const DeltaRule& op) {
    return {op.q.type == DType::BF16 && op.key_size == kTunedSize && op.value_size() == kTunedSize,
            static_cast<int>(ceil_div(op.key_size, kSide)),
            static_cast<int>(ceil_div(op.value_size(), kSide))};
  }

  /// Each span's last chunk may be short.
  static constexpr Index chunk_count(const DeltaRule& op) {
    return op.q.rows / kChunk + std::ssize(op.spans);
  }

  constexpr int input_parts() const { return tuned ? 1 : kAllParts; }
  /// Gradients end in bf16 there, whereas the memory is kept in f32.
  constexpr int gradient_parts() const { return tuned ? 2 : kAllParts; }

  // For one chunk of one head.
  constexpr int keys_bytes() const { return 8 * key_squares * input_parts() * kPartBytes; }
  constexpr int values_bytes(int parts) const { return 2 * value_squares * parts * kPartBytes; }
  constexpr int sums_bytes() const { return 8 * key_squares * kPartBytes; }
  constexpr int memory_bytes() const {
    return key_squares * value_squares * gradient_parts() * kPartBytes;
  }
};

}  // namespace graft
