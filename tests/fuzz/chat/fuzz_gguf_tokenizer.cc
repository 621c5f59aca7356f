// The input is a GGUF file with a vocabulary.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/utf8.h"
#include "platform/error.h"
#include "tokenizer/gguf/tokenizer.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  std::optional<Gguf> file;
  std::optional<TextAssets> assets;
  try {
    file = Gguf::parse(std::as_bytes(std::span(data, size)), "input");
    assets = load_text_assets(*file);
  } catch (const InputError&) {
    return 0;
  }
  // What loads must also be saved, and mean the same then.
  const Tokenizer& tokenizer = assets->tokenizer;
  const Tokenizer saved =
      Tokenizer::from_json(write_tokenizer_json(describe_tokenizer(*file), "input"), "saved");
  ensure(saved.size() == tokenizer.size(), "the saved tokenizer to have every token");
  std::string text = " ab  ba\n";
  for (TokenId id = 0; id < tokenizer.size(); ++id) text += tokenizer.token(id);
  const std::vector<TokenId> ids = tokenizer.encode(text, {.add_special_tokens = true});
  ensure(ids == saved.encode(text, {.add_special_tokens = true}), "the same ids once saved");
  ensure(utf8::is_valid(tokenizer.decode(ids, false)), "a text's ids to decode to UTF-8");
  for (const TokenId id : assets->end_tokens) {
    ensure(id >= 0 && id < tokenizer.size(), "end tokens in the vocabulary");
  }
  return 0;
}
