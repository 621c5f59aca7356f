#include "base/hash.h"

#include <openssl/evp.h>
#include <xxhash.h>
#ifdef GRAFT_XXHASH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

#include <charconv>

#include "platform/error.h"

namespace graft {

std::uint64_t hash_bytes(std::span<const std::byte> bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

Checksummer::Checksummer() : state_(XXH3_createState(), XXH3_freeState) {
  ensure(XXH3_128bits_reset(static_cast<XXH3_state_t*>(state_.get())) == XXH_OK,
         "memory for a checksum");
}

void Checksummer::add(std::span<const std::byte> bytes) {
  XXH3_128bits_update(static_cast<XXH3_state_t*>(state_.get()), bytes.data(), bytes.size());
}

Checksum Checksummer::finish() {
  auto* state = static_cast<XXH3_state_t*>(state_.get());
  XXH128_canonical_t canonical;
  XXH128_canonicalFromHash(&canonical, XXH3_128bits_digest(state));
  XXH3_128bits_reset(state);
  return std::to_array(canonical.digest);
}

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  auto* context = static_cast<EVP_MD_CTX*>(context_.get());
  ensure(context != nullptr && EVP_DigestInit_ex(context, EVP_sha256(), nullptr) == 1,
         "OpenSSL to offer SHA-256");
}

void Sha256::add(std::span<const std::byte> bytes) {
  EVP_DigestUpdate(static_cast<EVP_MD_CTX*>(context_.get()), bytes.data(), bytes.size());
}

void Sha256::add_text(std::string_view text) {
  add_value<std::uint64_t>(text.size());
  add(std::as_bytes(std::span(text)));
}

Digest Sha256::finish() {
  Digest digest{};
  EVP_DigestFinal_ex(static_cast<EVP_MD_CTX*>(context_.get()), digest.data(), nullptr);
  return digest;
}

std::string to_hex(std::span<const std::uint8_t> bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  text.reserve(2 * bytes.size());
  for (const std::uint8_t byte : bytes) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

std::optional<std::vector<std::uint8_t>> from_hex(std::string_view text) {
  if (text.size() % 2 != 0) return std::nullopt;
  std::vector<std::uint8_t> bytes(text.size() / 2);
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    const char* pair = &text[2 * i];
    if (std::from_chars(pair, pair + 2, bytes[i], 16).ptr != pair + 2) return std::nullopt;
  }
  return bytes;
}

}  // namespace graft
