#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "base/error.h"

namespace graft::cli {
namespace {

// CLI11 takes whatever follows a flag as its value, be it another flag, and does so after `--flag=`
// too.
std::vector<std::string> with_explicit_values(const std::deque<Flag>& flags,
                                              const std::vector<std::string>& words) {
  const auto find = [&](std::string_view word) {
    return std::ranges::find_if(flags, [&](const Flag& flag) {
      return word.starts_with('-') && (word == flag.name || word == flag.short_name);
    });
  };
  std::vector<std::string> result;
  auto word = words.begin();
  for (; word != words.end() && *word != "--"; ++word) {
    const std::string name = word->substr(0, word->size() - (word->ends_with('=') ? 1 : 0));
    const auto flag = find(name);
    if (flag == flags.end() || flag->is_switch()) {
      result.push_back(*word);
    } else if (name != *word) {
      result.insert(result.end(), {name, ""});
    } else if (++word != words.end() && find(word->substr(0, word->find('='))) == flags.end()) {
      result.insert(result.end(), {name, *word});
    } else {
      fail_input("{0} needs a value: {0} {1}", name, flag->placeholder);
    }
  }
  result.insert(result.end(), word, words.end());
  return result;
}

}  // namespace

Arguments sort_arguments(const std::deque<Flag>& flags, const std::vector<std::string>& words) {
  CLI::App app;
  app.allow_extras();
  std::vector<const CLI::Option*> options;
  for (const Flag& flag : flags) {
    const std::string names =
        flag.short_name.empty() ? flag.name : flag.short_name + "," + flag.name;
    CLI::Option* option = flag.is_switch() ? app.add_flag(names) : app.add_option(names);
    options.push_back(option->take_all());
  }

  std::vector<std::string> reversed = with_explicit_values(flags, words);
  std::ranges::reverse(reversed);
  Arguments arguments;
  try {
    app.parse(reversed);
  } catch (const CLI::CallForHelp&) {
    arguments.help = true;
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  for (const CLI::Option* option : options) arguments.values.push_back(option->results());
  arguments.others = app.remaining();
  std::erase(arguments.others, "--");
  return arguments;
}

}  // namespace graft::cli
