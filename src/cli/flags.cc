#include "cli/flags.h"

#include <algorithm>
#include <map>

#include "base/strings.h"
#include "cli/arguments.h"
#include "cli/config_file.h"
#include "cli/suggestion.h"
#include "cli/trl_config.h"
#include "platform/error.h"

namespace graft::cli {
namespace {

/// "--max-length", "max_length" and "Max-Length" are one key.
std::string config_key(std::string_view name) {
  return replace_all(lower_case(name.substr(name.starts_with("--") ? 2 : 0)), "_", "-");
}

bool takes_path(const Flag& flag) {
  return flag.is_positional() || flag.is_path_list || flag.placeholder == "FILE" ||
         flag.placeholder == "DIR";
}

void set(Flag& flag, std::string_view value, std::string_view place) {
  try {
    flag.set(value);
  } catch (const InputError& error) {
    fail_input("{}: {}", place, error.what());
  }
  flag.given = true;
}

std::string spelling(const Flag& flag) {
  return fmt::format("{}{}{}{}{}{}", flag.short_name, flag.short_name.empty() ? "" : ", ",
                     flag.name, flag.placeholder.empty() ? "" : " ", flag.placeholder,
                     flag.is_path_list ? "..." : "");
}

std::string usage(std::string_view command, const std::deque<Flag>& flags) {
  std::string line = fmt::format("graft {}", command);
  for (const Flag& flag : flags) {
    if (flag.is_positional()) {
      line += flag.is_required ? " " + spelling(flag) : " [" + spelling(flag) + "]";
    } else if (flag.is_required) {
      line += fmt::format(" {} {}", flag.short_name.empty() ? flag.name : flag.short_name,
                          flag.placeholder);
    }
  }
  return line + " [flags]";
}

std::string describe(const std::deque<Flag>& flags) {
  constexpr std::size_t kColumn = 30;
  std::string text;
  std::string_view section;
  for (const Flag& flag : flags) {
    if (flag.section != section) text += fmt::format("\n{}:\n", flag.section);
    section = flag.section;
    const std::string left = "  " + spelling(flag);
    const bool fits = left.size() + 2 <= kColumn;
    if (!fits) text += left + "\n";
    text += fmt::format("{:{}}{}\n", fits ? left : "", kColumn, flag.help);
  }
  return text;
}

}  // namespace

Flags::Flags(std::string command, std::string summary, std::vector<std::string> arguments,
             Reporter& reporter)
    : command_(std::move(command)),
      summary_(std::move(summary)),
      arguments_(std::move(arguments)),
      reporter_(reporter) {}

Flag& Flags::add_action(std::string_view usage, std::function<void(std::string_view)> set,
                        std::string_view help) {
  const std::size_t space = usage.find(' ');
  Flag& flag = flags_.emplace_back();
  flag.name = usage.substr(0, space);
  if (space != std::string_view::npos) flag.placeholder = usage.substr(space + 1);
  flag.help = help;
  flag.section = section_;
  flag.set = std::move(set);
  return flag;
}

void Flags::add_config() {
  add("--config FILE", config_, "YAML with the flags' names as keys, or TRL's; flags win");
}

void Flags::parse() {
  apply_arguments();
  if (!config_.empty()) apply_config();
  for (const Flag& flag : flags_) {
    if (flag.is_required && !flag.given) {
      fail_input("{} is missing; usage: {}", flag.name, usage(command_, flags_));
    }
  }
}

std::vector<std::string> Flags::words() const {
  std::vector<std::string> all = arguments_;
  all.insert(all.begin(), command_);
  return all;
}

bool Flags::given(std::string_view name) const {
  const auto flag = std::ranges::find(flags_, name, &Flag::name);
  ensure(flag != flags_.end(), "a flag that was added");
  return flag->given;
}

void Flags::refuse_if_given(std::string_view name, std::string_view when) const {
  if (given(name)) fail_input("{} has no effect {}; leave it out", name, when);
}

void Flags::apply_arguments() {
  const Arguments arguments = sort_arguments(flags_, arguments_);
  if (arguments.help) {
    std::vector<FlagUsage> named;
    for (const Flag& flag : flags_) {
      if (!flag.is_positional()) named.push_back(flag);
    }
    throw HelpWanted{
        fmt::format("{}.\n\nUsage: {}\n{}", summary_, usage(command_, flags_), describe(flags_)),
        std::move(named)};
  }
  if (!arguments.others.empty()) {
    const std::string& word = arguments.others.front();
    if (word.size() < 2 || !word.starts_with('-')) {
      fail_input("'{:.100}' is one argument too many; quote text that has spaces. Usage: {}", word,
                 usage(command_, flags_));
    }
    std::vector<std::string> names;
    for (const Flag& flag : flags_) names.push_back(flag.name);
    const std::string typed = word.substr(0, word.find('='));
    const std::string own = "--" + own_name_of(typed);
    fail_input("graft {0} has no flag {1:.100}{2}; see graft {0} --help", command_, typed,
               suggestion(std::ranges::count(names, own) > 0 ? own : typed, names));
  }
  for (std::size_t i = 0; i < flags_.size(); ++i) {
    const std::vector<std::string>& values = arguments.values[i];
    for (const std::string& value : values) set(flags_[i], value, flags_[i].name);
    if (!values.empty()) typed_[flags_[i].name] = values.back();
    if (flags_[i].is_repeatable) continue;
    if (std::ranges::adjacent_find(values, std::not_equal_to()) != values.end()) {
      reporter_.warning(fmt::format("{} is given more than once; only the last, '{:.100}', counts",
                                    flags_[i].name, values.back()));
    }
  }
}

void Flags::apply_config() {
  std::vector<std::string> keys;
  std::vector<bool> overridden;
  for (const Flag& flag : flags_) {
    keys.push_back(config_key(flag.name));
    overridden.push_back(flag.given || (!flag.alternative.empty() && given(flag.alternative)));
  }
  std::map<std::string, int> lines;
  std::vector<ConfigEntry> entries = read_config_file(config_);
  if (is_trl_config(entries)) entries = from_trl_config(entries, config_, typed_, reporter_);
  for (const ConfigEntry& entry : entries) {
    const std::string place = fmt::format("{}, line {}", config_, entry.line);
    const std::string key = config_key(entry.key);
    const std::size_t index = std::ranges::find(keys, key) - keys.begin();
    if (index == keys.size()) {
      fail_input("{}: unknown key '{:.100}'{}; the keys are the flags of graft {} --help", place,
                 entry.key, suggestion(key, keys), command_);
    }
    if (key == "config") fail_input("{}: a config file cannot name another", place);
    if (const auto [first, is_new] = lines.emplace(key, entry.line); !is_new) {
      fail_input("{}: {} is already set on line {}; keep one", place, key, first->second);
    }
    Flag& flag = flags_[index];
    if (entry.form == ConfigEntry::Form::Nested) {
      fail_input("{}: a list's items must be plain values", place);
    }
    if (entry.form == ConfigEntry::Form::Mapping && flag.placeholder != "JSON") {
      fail_input("{}: {} takes a value, not keys of its own; quote text that has a colon or braces",
                 place, key);
    }
    const bool is_list = entry.form == ConfigEntry::Form::List;
    if (is_list && !flag.is_path_list && flag.placeholder.find(',') == std::string::npos) {
      fail_input("{}: {} takes one value, not a list; quote text that has brackets", place, key);
    }
    if (overridden[index] || entry.form == ConfigEntry::Form::Empty) continue;
    for (const std::string& value :
         is_list&& flag.is_path_list ? entry.items : std::vector{entry.value}) {
      set(flag, takes_path(flag) ? with_home(value) : value, fmt::format("{}: {}", place, key));
    }
  }
}

}  // namespace graft::cli
