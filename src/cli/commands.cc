#include <array>

#include "cli/command.h"

namespace graft::cli {

std::span<const Command> all_commands() {
  static constexpr std::array kCommands = {
      Command{"train", "Fine-tune a model on a data file", run_train},
      Command{"plan", "Work out a run's memory and traffic, for any number of ranks", run_plan},
      Command{"eval", "Score a model on a data file", run_eval},
      Command{"generate", "Answer a prompt, or each row of a file", run_generate},
      Command{"chat", "Talk with a model", run_chat},
      Command{"serve", "Serve a model and its adapters to OpenAI clients", run_serve},
      Command{"store", "Keep adapters in memory, for servers to read by RDMA", run_store},
      Command{"data", "Show a data file as the model will see it", run_data},
      Command{"inspect", "Describe a model or an adapter", run_inspect},
      Command{"export", "Write a model or an adapter for llama.cpp, Ollama or transformers",
              run_export},
      Command{"doctor", "Describe the hardware, and check each operation on it", run_doctor},
      Command{"completion", "Print a script that completes commands and flags in a shell",
              run_completion},
  };
  return kCommands;
}

std::deque<config::Option> list_flags(const Command& command, Console& console) try {
  Flags flags({std::string(command.name), "--help"}, command.summary, console);
  command.run(flags, console);
  return {};
} catch (HelpWanted& help) {
  std::erase_if(help.options, [](const config::Option& entry) { return entry.is_positional; });
  return std::move(help.options);
}

Engine open_engine(const config::EngineCommand& given, Reporter& reporter) {
  const Model base = Model::open(given.model, reporter, given.model_options);
  EngineOptions options = given.engine;
  if (!given.adapter.empty()) options.adapter = Adapter::open(given.adapter, base, reporter);
  return Engine(base, options, reporter);
}

}  // namespace graft::cli
