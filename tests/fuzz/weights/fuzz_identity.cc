// A model's identity: as it is, and behind a checksum that fits it.
#include <cstdint>

#include "base/hash.h"
#include "platform/error.h"
#include "weights/identity_text.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  const std::string input(reinterpret_cast<const char*>(data), size);
  for (const std::string& text : {input, fmt::format("1:{:016x}:{}", hash_text(input), input)}) {
    try {
      const Identity identity = parse_identity(text);
      std::vector<WeightSample> samples;
      for (const auto& [key, sample] : identity.samples) {
        ensure(rounding_error(sample.type) > 0, "a sample to have a type");
        samples.push_back(sample);
      }
      const Identity again = parse_identity(identity_text(identity.vocabulary, samples));
      ensure(again.samples.size() == samples.size(), "an identity to be read as it was written");
    } catch (const InputError&) {
    }
  }
  return 0;
}
