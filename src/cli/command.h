#pragma once

#include <span>

#include "cli/console.h"
#include "cli/flags.h"
#include "graft/error.h"

// A command parses its flags into its struct of config/commands.h, works and prints.
// It fails by throwing: InputError for exit status 2, Stopped for 130, anything else for 1.
namespace graft::cli {

/// A signal ended the command, which has put its work in order. The message says how to go on.
class Stopped : public Error {
 public:
  using Error::Error;
};

/// Ends the program with nothing more to say: another process has said it.
struct Finished {
  int status = 0;
};

struct Command {
  std::string_view name;
  const char* summary;
  void (*run)(Flags&, Console&);
};

std::span<const Command> all_commands();
/// Without its positional arguments.
std::deque<config::Option> list_flags(const Command& command, Console& console);
Engine open_engine(const config::EngineCommand& given, Reporter& reporter);

void run_train(Flags& flags, Console& console);
void run_plan(Flags& flags, Console& console);
void run_eval(Flags& flags, Console& console);
void run_generate(Flags& flags, Console& console);
void run_chat(Flags& flags, Console& console);
void run_serve(Flags& flags, Console& console);
void run_store(Flags& flags, Console& console);
void run_data(Flags& flags, Console& console);
void run_export(Flags& flags, Console& console);
void run_inspect(Flags& flags, Console& console);
void run_doctor(Flags& flags, Console& console);
void run_completion(Flags& flags, Console& console);

}  // namespace graft::cli
