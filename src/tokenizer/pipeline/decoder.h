#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace graft {

/// How tokens become text. The members apply in this order.
struct DecoderSpec {
  enum class Bytes : std::uint8_t {
    None,
    /// Tokens are spelt in the byte-level alphabet.
    Alphabet,
    /// Tokens such as <0x0A> are bytes.
    Fallback
  };

  /// Put between tokens.
  std::string separator;
  /// Replaced in each token, unless empty.
  std::string pattern;
  std::string replacement;
  /// The first token loses `pattern` instead.
  bool erase_in_first = false;
  Bytes bytes = Bytes::None;
  /// Up to `strip_count` copies of this character are taken from the start of the text.
  std::string strip;
  std::size_t strip_count = 0;
};

struct DecoderState {
  /// Bytes whose text depends on the tokens to come.
  std::string held;
  bool saw_token = false;
  bool saw_text = false;
  std::size_t stripped = 0;
};

/// Appends as much text as `token` settles.
void decode_token(const DecoderSpec& spec, std::string_view token, DecoderState& state,
                  std::string& text);

/// What `token` adds after other tokens, which may be part of a character.
std::string decode_bytes(const DecoderSpec& spec, std::string_view token);

/// Appends what is still held back.
void finish_decoding(const DecoderSpec& spec, DecoderState& state, std::string& text);

}  // namespace graft
