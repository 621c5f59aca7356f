#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace graft {

/// How each next token is chosen: temperature, then top-k, then top-p, as in transformers.
struct SamplingOptions {
  std::int64_t max_tokens = 512;
  /// 0 takes the most likely token.
  double temperature = 0;
  double top_p = 1;
  /// 0 for no limit.
  std::int64_t top_k = 0;
  /// An answer depends on the seed and its prompt's index, not on what runs beside it.
  std::uint64_t seed = 0;
  /// Last of all, tokens less likely than this fraction of the most likely one are left out.
  double min_p = 0;
  /// As in transformers: above 1, it discourages the tokens of the prompt and of the answer so far.
  double repetition_penalty = 1;
  /// An answer ends before the first of these texts.
  std::vector<std::string> stop;
  /// A JSON Schema that every answer must match.
  std::string json_schema;
  /// Fills `Completion::logprobs`.
  bool logprobs = false;
};

}  // namespace graft
