#include <algorithm>
#include <new>

#include "cli/command.h"
#include "cli/local_ranks.h"
#include "config/suggestion.h"
#include "platform/error.h"
#include "platform/process.h"
#include "platform/signals.h"

namespace graft::cli {
namespace {

std::string overview() {
  std::string text =
      "Graft fine-tunes open language models, and serves the results.\n\nUsage: graft COMMAND "
      "...\n\n";
  for (const Command& command : all_commands()) {
    text += fmt::format("  {:12}{}\n", command.name, command.summary);
  }
  return text +
         "\ngraft COMMAND --help lists a command's flags; graft --version gives the version.\n";
}

void dispatch(std::vector<std::string> words, Console& console) {
  if (words.size() == 2 && words[0] == "help") words = {words[1], "--help"};
  if (words.empty()) fail_input("a command is missing\n\n{}", overview());
  const std::string& name = words[0];
  if (name == "--help" || name == "-h" || name == "help") throw HelpWanted{overview()};
  if (name == "--version") {
    if (words.size() > 1) fail_input("--version takes no arguments");
    console.print("graft " GRAFT_VERSION "\n");
    return;
  }
  std::vector<std::string> names;
  for (const Command& command : all_commands()) {
    names.emplace_back(command.name);
    if (command.name != name) continue;
    Flags flags(words, command.summary, console);
    command.run(flags, console);
    return;
  }
  fail_input("'{:.100}' is not a command{}; see graft --help", name,
             config::suggestion(name, names));
}

int run(std::vector<std::string> words) {
  reserve_standard_streams();
  set_up_signals();
  Console console;
  try {
    try {
      dispatch(words_for_rank(std::move(words)), console);
    } catch (const HelpWanted& help) {
      console.print(help.text);
    }
    return 0;
  } catch (const Stopped& stop) {
    console.notice(stop.what());
    return kStoppedStatus;
  } catch (const InputError& error) {
    console.error(error.what());
    return 2;
  } catch (const Finished& end) {
    return end.status;
  } catch (const OutputClosed&) {
    return 1;
  } catch (const std::bad_alloc&) {
    console.error("out of memory; free some, or use a smaller model or --max-length");
  } catch (const std::exception& error) {
    console.error(error.what());
  }
  return 1;
}

}  // namespace
}  // namespace graft::cli

int main(int argc, char** argv) { return graft::cli::run({argv + std::min(argc, 1), argv + argc}); }
