#pragma once

#include <span>

#include "cli/console.h"
#include "cli/flags.h"
#include "graft/error.h"

// A command binds its flags to local variables, parses, works and prints:
//
//     void run_example(Flags& flags, Console& console) {
//       std::string path;
//       bool json = false;
//       flags.add("PATH", path, "A folder").required();
//       flags.add("--json", json, "Print one JSON object");
//       flags.parse();
//       console.print_text(describe(path, console));
//     }
//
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
std::vector<FlagUsage> list_flags(const Command& command, Console& console);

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
