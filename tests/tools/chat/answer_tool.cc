// Lets the reference tests drive AnswerFormat: `answer_tool MODEL`. Each line of input is
// {"template": FILE, "request": {...}, "answers": [TEXT, ...], "cuttings": [[TEXT, ...], ...]}, and
// gets a line with {"error"}, or with
//
//   "answers"   for each, the "text" of its tokens, its "pieces", and "matches" if there is a
//   grammar "cuttings"  for each, the pieces that every push and the finish gave

#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "chat/answer/answer_format.h"
#include "platform/error.h"

namespace graft {
namespace {

Json described(const std::vector<AnswerPiece>& pieces) {
  Json list = Json::array();
  for (const AnswerPiece& piece : pieces) {
    const char* kind = piece.kind == AnswerPiece::Kind::Reasoning ? "reasoning"
                       : piece.kind == AnswerPiece::Kind::Content ? "content"
                                                                  : "call";
    list.push_back({{"kind", kind}, {"text", piece.text}, {"function", piece.function}});
  }
  return list;
}

Json parsed(const AnswerFormat& format, const std::vector<std::string>& cutting) {
  const std::unique_ptr<AnswerParser> parser = format.make_parser();
  Json steps = Json::array();
  for (const std::string& text : cutting) steps.push_back(described(parser->push(text)));
  steps.push_back(described(parser->finish()));
  return steps;
}

Json streamed(const AnswerFormat& format, const ChatFormat& chat, const std::string& answer) {
  const Tokenizer& tokenizer = chat.assets().tokenizer;
  AnswerStream stream(tokenizer, chat.channels());
  std::string text;
  for (const TokenId token : tokenizer.encode(answer)) text += stream.push(token);
  text += stream.finish();
  Json result = {{"text", text}, {"pieces", parsed(format, {text})}};
  if (format.grammar()) result["matches"] = format.grammar()->matches(text);
  return result;
}

Json reply(const Json& line, const ChatFormat& chat) {
  const Json& request = line.at("request");
  const AnswerFormat format(request, chat, chat.encode_prompt(request));
  Json result = {{"answers", Json::array()}, {"cuttings", Json::array()}};
  for (const Json& answer : line.at("answers")) {
    result["answers"].push_back(streamed(format, chat, answer.get<std::string>()));
  }
  for (const Json& cutting : line.at("cuttings")) {
    result["cuttings"].push_back(parsed(format, cutting.get<std::vector<std::string>>()));
  }
  return result;
}

void run(const Path& model) {
  const TextAssets assets = load_text_assets(model);
  Reporter silent;
  std::map<std::string, ChatFormat> chats;
  for (std::string text; std::getline(std::cin, text);) {
    const Json line = parse_json(text, "input");
    const auto file = line.at("template").get<std::string>();
    Json result;
    try {
      const auto chat =
          chats.try_emplace(file, assets, ChatSettings{.template_file = file}, silent);
      result = reply(line, chat.first->second);
    } catch (const InputError& error) {
      result = {{"error", error.what()}};
    }
    // A strict dump, so that a piece which is not UTF-8 fails the test.
    std::cout << result.dump() << std::endl;
  }
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  if (argc != 2) return 2;
  graft::run(argv[1]);
}
