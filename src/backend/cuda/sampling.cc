#include "backend/cuda/groups.h"

namespace graft::cuda {
namespace {

class GpuSampling final : public SamplingOperations {
 public:
  explicit GpuSampling(Launcher& gpu) : gpu_(gpu) {}

  void run(const Sample& op) override {
    gpu_.begin();
    const Index draws = op.results.rows;
    const Index chunks = ceil_div(op.logits.cols, SampleWork::kChunk);
    const auto summary = [&] { return gpu_.take(DType::F32, draws, chunks); };
    const SampleWork work{
        {op.logits, gpu_.staged(op.draws), op.results}, summary(), summary(), summary()};
    gpu_.launch(kernel::summarize_logits, over_teams(chunks, SampleWork::kChunk).times(draws),
                work);
    const Index shared_bytes = float_bytes(DType::F32, (SampleWork::kBins + 1) * kBlockThreads);
    gpu_.launch(kernel::sample, {{draws, 1, 1}, {kBlockThreads, 1}, shared_bytes}, work);
  }

 private:
  Launcher& gpu_;
};

}  // namespace

std::unique_ptr<SamplingOperations> make_sampling(Launcher& gpu) {
  return std::make_unique<GpuSampling>(gpu);
}

}  // namespace graft::cuda
