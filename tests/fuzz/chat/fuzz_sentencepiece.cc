// The input is a tokenizer.model.

#include <cstdint>
#include <string_view>

#include "base/utf8.h"
#include "platform/error.h"
#include "tokenizer/sentencepiece_model.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  try {
    const SentencePieceModel model =
        parse_sentencepiece_model({reinterpret_cast<const char*>(data), size}, "input");
    for (const Piece& piece : model.pieces) {
      ensure(!piece.text.empty() && utf8::is_valid(piece.text), "pieces of UTF-8");
    }
    const auto any = [](const Piece& /*piece*/) { return true; };
    for (const auto& [left, right] :
         spell_merges(model.pieces, find_merges(model.pieces, any, "input"))) {
      ensure(utf8::is_valid(left) && utf8::is_valid(right), "merges of whole characters");
    }
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
