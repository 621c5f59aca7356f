#pragma once

#include <limits>
#include <optional>

#include "platform/file.h"
#include "tensor/matrix.h"

namespace graft::server {

class Fields;

inline constexpr Index kUnlimited = std::numeric_limits<std::int32_t>::max();

/// The settings that a request, an adapter and the model may each make, and win in that order.
struct SamplingChoices {
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<Index> top_k;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::optional<Index> max_tokens;

  SamplingChoices over(const SamplingChoices& defaults) const;
};

/// All but `max_tokens`, whose name differs. Throws HttpError 400.
SamplingChoices read_sampling(Fields& fields);

/// From a folder's generation_config.json or a GGUF file's metadata. Throws InputError.
SamplingChoices read_sampling_defaults(const Path& model);

}  // namespace graft::server
