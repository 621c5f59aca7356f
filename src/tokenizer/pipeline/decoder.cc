#include "tokenizer/pipeline/decoder.h"

#include <charconv>
#include <optional>

#include "base/strings.h"
#include "base/utf8.h"
#include "tokenizer/pipeline/byte_alphabet.h"

namespace graft {
namespace {

// An added token may have characters outside the alphabet; then it stands for its own text.
std::string alphabet_bytes(std::string_view token) {
  std::string bytes;
  for (std::size_t at = 0; at < token.size();) {
    const auto [code, size] = utf8::character_at(token, at);
    if (code >= kByteOfLetter.size() || kByteOfLetter[code] < 0) return std::string(token);
    bytes += static_cast<char>(kByteOfLetter[code]);
    at += size;
  }
  return bytes;
}

std::optional<char> fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return std::nullopt;
  std::uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

void emit(const DecoderSpec& spec, std::string_view bytes, DecoderState& state, std::string& text) {
  while (!state.saw_text && state.stripped < spec.strip_count && bytes.starts_with(spec.strip)) {
    bytes.remove_prefix(spec.strip.size());
    ++state.stripped;
  }
  state.saw_text |= !bytes.empty();
  utf8::append_repaired(bytes, text);
}

}  // namespace

void decode_token(const DecoderSpec& spec, std::string_view token, DecoderState& state,
                  std::string& text) {
  if (state.saw_token) text += spec.separator;
  const bool erase = spec.erase_in_first && !state.saw_token;
  const std::string piece =
      replace_all(token, spec.pattern, erase ? std::string_view() : spec.replacement);
  state.saw_token = true;
  if (spec.bytes == DecoderSpec::Bytes::Alphabet) {
    state.held += alphabet_bytes(piece);
    const std::size_t settled = state.held.size() - utf8::unfinished_suffix(state.held);
    emit(spec, std::string_view(state.held).substr(0, settled), state, text);
    state.held.erase(0, settled);
  } else if (const auto byte = fallback_byte(piece);
             byte && spec.bytes == DecoderSpec::Bytes::Fallback) {
    state.held += *byte;
  } else {
    finish_decoding(spec, state, text);
    emit(spec, piece, state, text);
  }
}

std::string decode_bytes(const DecoderSpec& spec, std::string_view token) {
  const std::string piece = replace_all(token, spec.pattern, spec.replacement);
  if (spec.bytes == DecoderSpec::Bytes::Alphabet) return spec.separator + alphabet_bytes(piece);
  const auto byte = fallback_byte(piece);
  if (byte && spec.bytes == DecoderSpec::Bytes::Fallback) return spec.separator + *byte;
  return spec.separator + piece;
}

void finish_decoding(const DecoderSpec& spec, DecoderState& state, std::string& text) {
  // One bad byte spoils a whole run of byte tokens, which is why a run is held until it ends.
  if (spec.bytes == DecoderSpec::Bytes::Fallback && !utf8::is_valid(state.held)) {
    for (std::size_t i = 0; i < state.held.size(); ++i) emit(spec, utf8::kReplacement, state, text);
  } else {
    emit(spec, state.held, state, text);
  }
  state.held.clear();
}

}  // namespace graft
