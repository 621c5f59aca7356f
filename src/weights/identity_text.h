#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>

#include "weights/weight_samples.h"

// An identity is "1:", a checksum of the rest, ":", the vocabulary's size, ":", and the model's
// WeightSamples in base 64.
namespace graft {

struct Identity {
  Index vocabulary = 0;
  std::map<std::uint32_t, WeightSample> samples;
};

std::string identity_text(Index vocabulary, std::span<const WeightSample> samples);

/// Throws InputError if it is damaged or of another version.
Identity parse_identity(std::string_view text);

}  // namespace graft
