#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/hash.h"
#include "base/json.h"
#include "base/random.h"
#include "grammar/constraint.h"
#include "platform/error.h"
#include "tokenizer/pipeline/spec.h"

namespace graft {
namespace {

constexpr TokenId kEnd = 256;
// Each byte opens at most one value, so a text this long is within the parser's depth.
constexpr std::size_t kMaxBytes = kMaxJsonDepth;

TokenIndex byte_tokens() {
  TokenizerSpec spec;
  for (int byte = 0; byte < kEnd; ++byte) {
    spec.model.tokens.push_back(fmt::format("<0x{:02X}>", byte));
  }
  spec.decoder.bytes = DecoderSpec::Bytes::Fallback;
  return TokenIndex(Tokenizer(std::move(spec), "bytes"));
}

// A random text of the grammar, unless it grows too long.
std::optional<std::string> walk(const Grammar& grammar, Random& random) {
  static const TokenIndex kTokens = byte_tokens();
  Constraint constraint(grammar, kTokens, {&kEnd, 1});
  for (std::string text; text.size() < kMaxBytes;) {
    std::array<float, kEnd + 1> logits{};
    for (float& logit : logits) logit = static_cast<float>(random.uniform());
    logits['"'] += 0.02F;
    constraint.mask(logits);
    const auto token = static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin());
    if (token == kEnd) return text;
    constraint.accept(token);
    text += static_cast<char>(token);
  }
  return std::nullopt;
}

}  // namespace
}  // namespace graft

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view source(reinterpret_cast<const char*>(data), size);
  graft::Grammar grammar;
  std::optional<std::string> text;
  try {
    grammar = graft::Grammar::json_schema(graft::parse_json(source, "input"));
    graft::Random random(graft::hash_text(source));
    text = graft::walk(grammar, random);
  } catch (const graft::InputError& error) {
    const std::string_view cause = error.what();
    graft::ensure(!cause.starts_with("the model has no token"), "no dead end");
  }
  if (text) {
    graft::ensure(graft::Json::accept(*text), "a complete text to be JSON");
    graft::ensure(grammar.matches(*text), "the mask to agree with the grammar");
  }
  return 0;
}
