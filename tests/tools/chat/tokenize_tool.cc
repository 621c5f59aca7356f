// Lets the reference tests drive the tokenizer.
//
//   tokenize_tool encode MODEL     a JSON answer for each line {"text", "literal", "ids"} of input
//   tokenize_tool assets MODEL     what load_text_assets finds
//   tokenize_tool ends MODEL       its end tokens
//   tokenize_tool save MODEL OUT   saves with the templates on standard input, a JSON object
//   tokenize_tool speed MODEL FILE  processor time to load, and to encode FILE

#include <ctime>
#include <iostream>
#include <string>
#include <vector>

#include "base/json.h"
#include "platform/error.h"
#include "tokenizer/text_assets.h"

namespace graft {
namespace {

std::string streamed(const Tokenizer& tokenizer, const std::vector<TokenId>& ids) {
  StreamDecoder decoder(tokenizer, false);
  std::string text;
  for (const TokenId id : ids) text += decoder.push(id);
  return text + decoder.finish();
}

// Decodes the request's "ids" if it has any, and otherwise the text's own.
Json answer(const Tokenizer& tokenizer, const Json& request) {
  const auto text = request.at("text").get<std::string>();
  std::vector<TextRange> literal;
  for (const Json& range : request.value("literal", Json::array())) {
    literal.push_back({range.at(0).get<std::size_t>(), range.at(1).get<std::size_t>()});
  }
  const std::vector<TokenId> encoded =
      tokenizer.encode(text, {request.value("add_special_tokens", false), literal});
  const std::vector<TokenId> ids = request.value("ids", encoded);
  return {{"ids", encoded},
          {"decoded", tokenizer.decode(ids, false)},
          {"streamed", streamed(tokenizer, ids)},
          {"without_special", tokenizer.decode(ids, true)}};
}

double processor_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

void print_speed(const Path& folder, const Path& file) {
  const std::string text = read_file(file, kMaxJsonFileBytes);
  const double start = processor_seconds();
  const Tokenizer tokenizer = load_text_assets(folder).tokenizer;
  const double loaded = processor_seconds();
  const std::size_t tokens = tokenizer.encode(text).size();
  fmt::print("loaded in {:.0f} ms; {} tokens at {:.1f} MB/s\n", (loaded - start) * 1e3, tokens,
             static_cast<double>(text.size()) / (processor_seconds() - loaded) / 1e6);
}

void run(const std::vector<std::string>& arguments) {
  const std::string& command = arguments.at(0);
  const Path folder = arguments.at(1);
  std::string line;
  if (command == "encode") {
    const Tokenizer tokenizer = load_text_assets(folder).tokenizer;
    // A strict dump, so that text which is not UTF-8 fails the test.
    while (std::getline(std::cin, line)) {
      std::cout << answer(tokenizer, parse_json(line, "input")).dump() << '\n';
    }
  } else if (command == "assets") {
    const TextAssets assets = load_text_assets(folder);
    std::cout << Json{{"size", assets.tokenizer.size()},
                      {"named_tokens", assets.named_tokens},
                      {"eos", assets.eos.value_or(-1)},
                      {"templates", assets.templates}};
  } else if (command == "ends") {
    std::cout << Json(load_text_assets(folder).end_tokens);
  } else if (command == "save") {
    std::getline(std::cin, line);
    save_text_assets(folder, parse_json(line, "input").get<TemplateSet>(), arguments.at(2));
  } else if (command == "speed") {
    print_speed(folder, arguments.at(2));
  } else {
    fail_input("unknown command {}", command);
  }
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  try {
    graft::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
