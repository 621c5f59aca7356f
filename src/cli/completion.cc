#include "base/strings.h"
#include "cli/command.h"
#include "platform/error.h"

namespace graft::cli {
namespace {

/// Separated by spaces. Empty unless the flag takes one of a few words.
std::string choices_of(const config::Option& flag) { return replace_all(flag.words, "|", " "); }

// Where it has nothing to offer, the shell offers files.
std::string bash_script(Console& console) {
  std::string names;
  std::string values;
  std::string flags;
  for (const Command& command : all_commands()) {
    names += fmt::format("{} ", command.name);
    std::string own = "--help";
    for (const config::Option& flag : list_flags(command, console)) {
      own += " " + flag.spelling();
      if (const std::string choices = choices_of(flag); !choices.empty()) {
        values +=
            fmt::format("    '{} {} '*) words='{}' ;;\n", command.name, flag.spelling(), choices);
      }
    }
    flags += fmt::format("    '{} '*' -'*) words='{}' ;;\n", command.name, own);
  }
  return fmt::format(R"sh(_graft() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD - 1]}} words=
  if [[ $current == = ]]; then current=; fi
  if [[ $previous == = ]]; then previous=${{COMP_WORDS[COMP_CWORD - 2]}}; fi
  case "${{COMP_WORDS[1]}} $previous $current" in
    'completion completion '*) words='bash fish zsh' ;;
{}{}  esac
  if ((COMP_CWORD == 1)); then words='{}--help --version'; fi
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}}
complete -o default -F _graft graft
)sh",
                     values, flags, names);
}

std::string fish_text(std::string_view text) {
  return "'" + replace_all(replace_all(text, "\\", "\\\\"), "'", "\\'") + "'";
}

std::string fish_script(Console& console) {
  std::string script =
      "complete -c graft -n '__fish_seen_subcommand_from completion' -xa "
      "'bash fish zsh'\n";
  for (const Command& command : all_commands()) {
    script += fmt::format("complete -c graft -n __fish_use_subcommand -xa {} -d {}\n", command.name,
                          fish_text(command.summary));
    for (const config::Option& flag : list_flags(command, console)) {
      const std::string choices = choices_of(flag);
      const std::string value = flag.placeholder.empty() ? "" : " -r";
      script += fmt::format(
          "complete -c graft -n '__fish_seen_subcommand_from {}' -l {}{} -d {}\n", command.name,
          flag.name, choices.empty() ? value : " -xa " + fish_text(choices), fish_text(flag.help));
    }
  }
  return script;
}

}  // namespace

void run_completion(Flags& flags, Console& console) {
  std::string shell;
  flags.add("SHELL", shell, "bash, fish or zsh").required();
  flags.parse();
  if (shell == "fish") return console.print(fish_script(console));
  if (shell != "bash" && shell != "zsh") config::refuse_value(shell, "bash, fish or zsh");
  if (shell == "zsh") {
    console.print(
        "(( $+functions[compdef] )) || { autoload -U compinit && compinit -i; }\n"
        "autoload -U +X bashcompinit && bashcompinit\n");
  }
  console.print(bash_script(console));
}

}  // namespace graft::cli
