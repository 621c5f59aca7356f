#include "cli/flags.h"

#include <CLI/CLI.hpp>
#include <map>

#include "config/config_file.h"
#include "config/suggestion.h"
#include "config/trl_config.h"
#include "platform/error.h"

namespace graft::cli {
namespace {

using config::Option;
using Entries = std::map<const CLI::Option*, Option*>;

struct HelpLayout final : CLI::Formatter {
  std::string usage;
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return "Usage: " + usage + "\n";
  }
};

CLI::Option* add_to(CLI::App& app, const Option& entry) {
  const std::string names = (entry.name == "output" ? "-o," : "") + entry.spelling();
  const bool is_switch = !entry.is_positional && entry.placeholder.empty();
  std::string help =
      entry.help + (entry.is_repeatable && !entry.is_path_list ? "; repeatable" : "");
  if (!entry.default_text.empty()) help += " (" + entry.default_text + ")";
  return (is_switch ? app.add_flag(names) : app.add_option(names))
      ->take_all()
      ->description(help)
      ->group(entry.section)
      ->option_text(entry.placeholder + (entry.is_path_list ? "..." : ""));
}

// CLI11 takes whatever follows a flag for its value, even another flag.
void require_values(const CLI::App& app, Entries& entries, std::span<const std::string> words) {
  const auto flag = [&](const std::string& name) {
    return name.starts_with('-') ? entries[app.get_option_no_throw(name)] : nullptr;
  };
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    const Option* entry = flag(*word);
    if (entry == nullptr || entry->placeholder.empty()) continue;
    if (++word == words.end() || flag(word->substr(0, word->find('='))) != nullptr) {
      fail_input("{0} needs a value: {0} {1}", word[-1], entry->placeholder);
    }
  }
}

}  // namespace

std::string Flags::usage() {
  std::string line = "graft " + words_.front();
  for (const Option& entry : options()) {
    const std::string word = entry.spelling() + (entry.is_path_list ? "..." : "");
    if (entry.is_positional) {
      line += entry.is_required ? " " + word : " [" + word + "]";
    } else if (entry.is_required) {
      line += fmt::format(" {} {}", entry.name == "output" ? "-o" : word, entry.placeholder);
    }
  }
  return line + " [flags]";
}

void Flags::parse() {
  apply_words();
  config::apply_config_file(*this, reporter_);
  for (const Option& entry : options()) {
    if (entry.is_required && !entry.given) {
      fail_input("{} is missing; usage: {}", entry.spelling(), usage());
    }
  }
  check_ranges();
}

void Flags::apply_words() {
  CLI::App app(summary_ + ".\n");
  const auto layout = std::make_shared<HelpLayout>();
  layout->usage = usage();
  app.formatter(layout)->allow_extras();
  // It takes all bare words, since CLI11 would add a stray one to any list of paths.
  app.add_option("WORD")->take_all()->allow_extra_args()->group("");
  Entries entries;
  std::deque<Option*> positions;
  std::vector<std::string> names;
  for (Option& entry : options()) {
    entries[add_to(app, entry)] = &entry;
    entry.is_positional ? positions.push_back(&entry) : names.push_back(entry.spelling());
  }
  require_values(app, entries, std::span(words_).subspan(1));
  // A NUL keeps CLI11 from reading on after `--flag=`, and from taking `[ab]` for a list.
  std::vector<std::string> reversed(words_.rbegin(), words_.rend() - 1);
  for (std::string& word : reversed) word.append(word.ends_with('=') || word.ends_with(']'), '\0');
  try {
    app.parse(reversed);
  } catch (const CLI::CallForHelp&) {
    throw HelpWanted{app.help(), options()};
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  for (const std::string& word : app.remaining()) {
    if (word == "--") continue;
    const std::string typed = word.substr(0, word.find('='));
    const Option* own = find(config::own_name_of(typed));
    fail_input("graft {0} has no flag {1:.100}{2}; see graft {0} --help", words_.front(), typed,
               config::suggestion(own != nullptr ? own->spelling() : typed, names));
  }

  std::map<const CLI::Option*, std::size_t> taken;
  Option* list = nullptr;
  for (const CLI::Option* parsed : app.parse_order()) {
    const std::vector<std::string>& values = parsed->results();
    // NOLINTNEXTLINE(readability-redundant-string-cstr): it leaves out that NUL.
    const std::string_view value = values.at(taken[parsed]++).c_str();
    Option* entry = entries[parsed];
    if (entry == nullptr) {
      // Paths that stand together are one list, but a flag's leaves the required arguments theirs.
      const bool is_awaited = !positions.empty() && positions.front()->is_required;
      if (list != nullptr && (list->is_positional || !is_awaited)) {
        entry = list;
      } else if (positions.empty()) {
        fail_input("'{:.100}' is one argument too many; quote text that has spaces. Usage: {}",
                   value, usage());
      } else {
        entry = positions.front();
        positions.pop_front();
      }
    } else if (!entry->is_repeatable && taken[parsed] == values.size() &&
               std::ranges::adjacent_find(values, std::not_equal_to()) != values.end()) {
      reporter_.warning(fmt::format("{} is given more than once; only the last, '{:.100}', counts",
                                    entry->spelling(), value));
    }
    entry->take(value, entry->spelling());
    list = entry->is_path_list ? entry : nullptr;
  }
}

}  // namespace graft::cli
