#include <fmt/core.h>

#include "backend/trial.h"

namespace graft::testing {
namespace {

TEST_P(BackendTest, LowRankUpdatesOfMixedShapes) {
  for (const DType stored : {compute(), DType::BF16}) {
    for (const DType result : {compute(), DType::F32}) {
      SCOPED_TRACE(fmt::format("{} factors, {} result", dtype_name(stored), dtype_name(result)));
      Trial trial(compute());
      std::vector<LowRankUpdate> updates;
      std::vector<Output> outputs;
      for (const auto& [rows, in, rank, out] : {std::array<Index, 4>{1, 1, 1, 1},
                                                {1, 64, 16, 32},
                                                {2, 83, 5, 37},
                                                {4, 301, 17, 15},
                                                {3, 7, 67, 130}}) {
        // What follows each row of b is NaN.
        const Matrix b =
            trial.blank(stored, out, rank + LowRankUpdate::kReadableBeyond).col_range(0, rank);
        trial.randomize(b);
        updates.push_back({trial.random(compute(), rows, in), trial.random(stored, rank, in), b,
                           0.25F, trial.random(result, rows, out)});
        outputs.push_back({"y", updates.back().y, sum_of(in + rank)});
      }
      trial.compare(LowRankUpdates{updates}, outputs);
    }
  }
}

TEST_P(BackendTest, MatmulAddsToAResultOfTheComputeType) {
  for (const auto& [m, n, k] : {std::array<Index, 3>{2, 19, 5}, {13, 130, 16}, {100, 70, 1700}}) {
    Trial trial(compute());
    Gemm gemm{.out = trial.random(compute(), m, n), .accumulate = true};
    gemm.add(trial.random(compute(), m, k), trial.random(DType::BF16, k, n, {true}));
    trial.compare(Matmul{{&gemm, 1}}, {{"out", gemm.out, sum_of(k)}});
  }
}

}  // namespace
}  // namespace graft::testing
