#include <iostream>

#include "cli/command.h"
#include "platform/process.h"
#include "platform/signals.h"

namespace graft::cli {
namespace {

/// The next message, or nothing at the end of the input. A backslash joins a line to the next.
std::optional<std::string> read_message(bool interactive, Console& console) {
  std::optional<std::string> message;
  for (std::string line;;) {
    if (interactive) console.prompt(message ? "... " : "\n>>> ");
    if (!std::getline(std::cin, line)) return message;
    if (line.ends_with('\r')) line.pop_back();
    message = message.value_or("") + line;
    if (!line.ends_with('\\')) return message;
    message->back() = '\n';
  }
}

/// Streams the assistant's next turn. At a terminal, Ctrl-C ends only that turn.
std::string answer(Engine& engine, std::span<const Message> messages,
                   const SamplingOptions& sampling, bool interactive, SignalWatcher& signals,
                   Console& console) {
  const Prompt prompt = engine.chat_prompt(messages);
  GenerateCallbacks callbacks;
  callbacks.on_text = [&](std::size_t /*prompt*/, std::string_view text) {
    console.print_text(text);
    return !signals.stop_requested();
  };
  if (interactive) signals.defer_stops();
  const Completion completion = engine.generate({&prompt, 1}, sampling, callbacks).front();
  const int signal = signals.end_deferral();
  console.print("\n");
  if (signal != 0 && signal != SIGINT) throw Stopped("Stopped.");
  if (signal == 0 && !completion.reached_end) {
    console.notice("The answer ended at a length limit; see --max-tokens.");
  }
  return completion.text;
}

}  // namespace

void run_chat(Flags& flags, Console& console) {
  config::ChatCommand given;
  flags.parse(given);
  SamplingOptions& sampling = given.sampling;
  config::warn_of_unused(flags, sampling, console);

  SignalWatcher signals;
  Engine engine = open_engine(given, console);
  const bool interactive = is_terminal(kStandardInput);
  if (interactive) {
    console.notice("/clear starts afresh, /exit or Ctrl-D leaves, \\ continues a line.");
  }
  std::vector<Message> messages;
  while (const std::optional<std::string> text = read_message(interactive, console)) {
    if (*text == "/exit" || *text == "/quit") return;
    if (*text == "/clear") messages.clear();
    if (*text == "/clear" || text->empty()) continue;
    messages.push_back({"user", *text});
    try {
      std::string reply = answer(engine, messages, sampling, interactive, signals, console);
      messages.push_back({"assistant", std::move(reply)});
      ++sampling.seed;
    } catch (const InputError& error) {
      // Someone who types keeps the conversation, less the message that could not be answered.
      if (!interactive) throw;
      signals.end_deferral();
      console.error(error.what());
      messages.pop_back();
    }
  }
  if (interactive) console.prompt("\n");
}

}  // namespace graft::cli
