// Lets the reference tests drive the template engine. Each line of input is
// {"template": TEXT, "cases": [VARIABLES, ...]}, and gets a line with {"text"} or {"error"} for
// each case. `render_tool REPEATS` renders each case so many times, and adds the mean
// "microseconds".

#include <chrono>
#include <iostream>
#include <optional>
#include <string>

#include "base/json.h"
#include "chat/chat_template.h"
#include "platform/error.h"

namespace graft {
namespace {

Json answer(const Json& request, int repeats) {
  using Clock = std::chrono::steady_clock;
  Json results = Json::array();
  std::optional<ChatTemplate> parsed;
  for (const Json& variables : request.at("cases")) {
    Json result;
    try {
      if (!parsed) parsed.emplace(request.at("template").get<std::string>(), "template");
      const auto start = Clock::now();
      for (int i = 0; i < repeats; ++i) result["text"] = parsed->render(variables);
      const std::chrono::duration<double, std::micro> time = Clock::now() - start;
      if (repeats > 1) result["microseconds"] = time.count() / repeats;
    } catch (const InputError& error) {
      result = {{"error", error.what()}};
    }
    results.push_back(result);
  }
  return results;
}

}  // namespace
}  // namespace graft

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  const int repeats = argc > 1 ? std::stoi(argv[1]) : 1;
  // A strict dump, so that text which is not UTF-8 fails the test.
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << graft::answer(graft::parse_json(line, "input"), repeats).dump() << std::endl;
  }
}
