// The input is a tokenizer.json, then a line break, then a text to encode.

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/utf8.h"
#include "platform/error.h"
#include "tokenizer/tokenizer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::size_t end = input.find('\n');
  const std::string_view text = input.substr(end == std::string_view::npos ? size : end + 1);
  try {
    const Tokenizer tokenizer = Tokenizer::from_json(input.substr(0, end), "input");
    std::vector<TokenId> ids(text.begin(), text.end());
    for (TokenId& id : ids) id %= tokenizer.size() + 1;
    ensure(utf8::is_valid(tokenizer.decode(ids, true)), "any ids to decode to UTF-8");

    for (const TextRange range : tokenizer.find_special(text)) {
      ensure(range.begin <= range.end && range.end <= text.size(), "ranges inside the text");
    }
    const std::array literal = {TextRange{text.size() / 2, text.size()}};
    ids = tokenizer.encode(text, {.add_special_tokens = true, .literal = literal});
    for (const TokenId id : ids) ensure(id >= 0 && id < tokenizer.size(), "ids in the vocabulary");
    ensure(utf8::is_valid(tokenizer.decode(ids, false)), "a text's ids to decode to UTF-8");
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
