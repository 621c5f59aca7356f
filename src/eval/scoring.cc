#include "eval/scoring.h"

namespace graft {

double score_rows(Decoder& decoder, const Dataset& data, std::span<const std::int64_t> rows,
                  Index micro_batch_tokens, FunctionRef<void(std::span<const float>)> on_row) {
  Batch batch;
  double sum = 0;
  // A row's sequences may fall into several passes.
  std::vector<float> of_row;
  std::size_t finished = 0;
  for_each_micro_batch(data, rows, micro_batch_tokens, 0, batch, [&] {
    for (const float logprob : decoder.score(batch)) {
      sum -= logprob;
      of_row.push_back(logprob);
      if (std::ssize(of_row) < data.size(rows[finished]).targets) continue;
      on_row(of_row);
      of_row.clear();
      ++finished;
    }
  });
  ensure(finished == rows.size(), "a log-probability for each trained token");
  return sum / static_cast<double>(total_size(data, rows).targets);
}

}  // namespace graft
