#include "weights/identity_text.h"

#include <openssl/evp.h>

#include <charconv>
#include <cmath>

#include "base/hash.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kSampleLetters = 80;
static_assert(sizeof(WeightSample) == kSampleLetters / 4 * 3);

std::string identity_header(std::string_view body) {
  return fmt::format("1:{:016x}:", hash_text(body));
}

}  // namespace

std::string identity_text(Index vocabulary, std::span<const WeightSample> samples) {
  std::string body = fmt::format("{}:", vocabulary);
  for (const WeightSample& sample : samples) {
    std::array<unsigned char, kSampleLetters + 1> letters{};
    EVP_EncodeBlock(letters.data(), reinterpret_cast<const unsigned char*>(&sample), sizeof sample);
    body.append(letters.begin(), letters.end() - 1);
  }
  return identity_header(body) + body;
}

Identity parse_identity(std::string_view text) {
  const auto require = [](bool holds) {
    if (holds) return;
    fail_input("the record of the base model's identity is damaged, or from a newer Graft");
  };
  std::string_view body = text.substr(std::min(text.size(), identity_header("").size()));
  require(text.starts_with(identity_header(body)));
  Identity identity;
  const std::size_t colon = body.find(':');
  require(colon != std::string_view::npos);
  std::from_chars(body.data(), body.data() + colon, identity.vocabulary);
  body.remove_prefix(colon + 1);
  require(identity.vocabulary > 0 && body.size() % kSampleLetters == 0);
  for (; !body.empty(); body.remove_prefix(kSampleLetters)) {
    WeightSample sample;
    const int size =
        EVP_DecodeBlock(reinterpret_cast<unsigned char*>(&sample),
                        reinterpret_cast<const unsigned char*>(body.data()), kSampleLetters);
    require(size == sizeof sample && sample.type <= DType::FP4 && std::isfinite(sample.size) &&
            std::isfinite(sample.step));
    identity.samples[sample.key] = sample;
  }
  return identity;
}

}  // namespace graft
