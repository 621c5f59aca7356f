// The operations that only generation needs.

#include "backend/sampling.h"
#include "backend/self_test/bench.h"

namespace graft::self_test {
namespace {

void decode_gemms(Bench& bench) {
  const Index in = 256 * bench.scaled(1);
  constexpr Index kOut = 16;
  for (const Index rows : {2, 9}) {
    const Matrix x = bench.values(rows, in);
    const auto layer = [&](DType type) {
      return Gemm{.out = bench.values(rows, kOut), .bias = bench.f32(1, kOut)}.add(
          x, bench.weight(type, kOut, in).transposed());
    };
    const std::array gemms{
        layer(DType::Q4_K), layer(DType::Q8_0),
        layer(DType::NF4).add(bench.values(rows, 8), bench.f32(kOut, 8).transposed())};
    bench.run(Matmul{gemms});
  }
}

void sampling(Bench& bench) {
  const Matrix logits = bench.f32(2, bench.scaled(300), 9);
  const std::array draws{
      Draw{}, Draw{.options = {.temperature = 0.5, .min_p = 0.1}, .uniform = 0.7, .row = 1},
      Draw{.options = {.temperature = 2, .top_p = 0.7, .top_k = 9}, .uniform = 0.4}};
  bench.run(Sample{logits, draws, bench.words(3, 1)});
  // Large ids would hide an error in the log-probabilities beside them.
  const std::array scored{Draw{.best_count = 2, .given = 1}};
  bench.run(Sample{logits.col_range(0, 5), scored, bench.f32(1, Sample::columns_for(2))});
}

constexpr std::array kServingCases{Case{"matmuls of a decode step", decode_gemms},
                                   Case{"sampling", sampling}};

}  // namespace

std::span<const Case> serving_cases() { return kServingCases; }

}  // namespace graft::self_test
