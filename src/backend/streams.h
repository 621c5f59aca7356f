#pragma once

// Reading and writing several residual streams, which lie side by side in each row. The terms are
// those of operations.h.

#include "backend/backend.h"

namespace graft {

/// y = the mean over the streams of sigmoid(gates) * x.
struct MixStreams {
  static constexpr auto kGroup = &Backend::streams;

  Matrix x;      // [tokens, streams * width], compute
  Matrix gates;  // as x
  Matrix y;      // [tokens, width], compute

  constexpr Index streams() const { return x.cols / y.cols; }
};

struct MixStreamsBackward {
  static constexpr auto kGroup = &Backend::streams;

  Matrix x;  // all compute
  Matrix gates;
  Matrix dy;
  Matrix dx;  // both overwritten
  Matrix dgates;

  constexpr Index streams() const { return x.cols / dy.cols; }
};

/// Adds x to each stream, times 2 sigmoid(the stream's logit / the number of streams).
struct WriteStreams {
  static constexpr auto kGroup = &Backend::streams;

  Matrix x;        // [tokens, width], f32
  Matrix logits;   // [tokens, streams], compute
  Matrix streams;  // [tokens, streams * width], f32
};

struct WriteStreamsBackward {
  static constexpr auto kGroup = &Backend::streams;

  Matrix x;
  Matrix logits;
  Matrix dstreams;  // f32
  Matrix dx;        // f32, overwritten
  Matrix dlogits;   // compute, overwritten
};

/// Gives each stream the values times sigmoid(sign(s) sqrt(max(|s|, kSmallestScore))), where s is
/// its query . key / sqrt(width).
struct GateValues {
  static constexpr auto kGroup = &Backend::streams;
  static constexpr double kSmallestScore = 1e-6;

  Matrix queries;  // [tokens, streams * width], compute
  Matrix keys;     // as queries
  Matrix values;   // [tokens, width], compute
  Matrix y;        // as queries
};

struct GateValuesBackward {
  static constexpr auto kGroup = &Backend::streams;

  Matrix queries;  // all compute
  Matrix keys;
  Matrix values;
  Matrix dy;
  Matrix dqueries;  // all three overwritten
  Matrix dkeys;
  Matrix dvalues;
};

void check(const MixStreams& op, DType compute);
void check(const MixStreamsBackward& op, DType compute);
void check(const WriteStreams& op, DType compute);
void check(const WriteStreamsBackward& op, DType compute);
void check(const GateValues& op, DType compute);
void check(const GateValuesBackward& op, DType compute);

class StreamOperations {
 public:
  virtual ~StreamOperations() = default;

  virtual void run(const MixStreams& op) = 0;
  virtual void run(const MixStreamsBackward& op) = 0;
  virtual void run(const WriteStreams& op) = 0;
  virtual void run(const WriteStreamsBackward& op) = 0;
  virtual void run(const GateValues& op) = 0;
  virtual void run(const GateValuesBackward& op) = 0;
};

}  // namespace graft
