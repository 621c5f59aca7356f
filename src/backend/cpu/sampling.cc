#include "backend/cpu/groups.h"
#include "backend/host_sampler.h"
#include "platform/error.h"

namespace graft::cpu {
namespace {

class CpuSampling final : public SamplingOperations {
 public:
  void run(const Sample& op) override {
    for (Index i = 0; i < op.results.rows; ++i) {
      const Draw& draw = op.draws[i];
      float* result = op.results.floats(i);
      try {
        sample(std::span(op.logits.floats(draw.row), op.logits.cols), draw, result);
      } catch (const Error&) {
        result[0] = Draw::kNoToken;
      }
    }
  }

 private:
  void sample(std::span<const float> logits, const Draw& draw, float* result) {
    const TokenId token = sampler_.choose(logits, draw);
    *result++ = static_cast<float>(token);
    if (draw.best_count == Draw::kUnscored) return;
    const TokenScores scores = score_token(logits, token, draw.best_count);
    *result++ = scores.chosen.logprob;
    for (const auto& [id, logprob] : scores.best) {
      *result++ = static_cast<float>(id);
      *result++ = logprob;
    }
  }

  Sampler sampler_;
};

}  // namespace

std::shared_ptr<SamplingOperations> make_sampling() { return std::make_shared<CpuSampling>(); }

}  // namespace graft::cpu
