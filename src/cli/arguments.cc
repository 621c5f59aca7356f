#include "cli/arguments.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "platform/error.h"

namespace graft::cli {
namespace {

/// Prepares a command line for CLI11. That takes whatever follows a flag as its value, be it
/// another flag, and does so after `--flag=` too. It would also add any stray word to a list of
/// paths, where only those that stand together belong to one.
class WordSorter {
 public:
  WordSorter(const std::deque<Flag>& flags, const std::vector<std::string>& words) : flags_(flags) {
    for (const Flag& flag : flags) {
      if (flag.is_positional()) open_positions_.push_back(&flag);
    }
    bool flags_ended = false;
    for (auto word = words.begin(); word != words.end(); ++word) {
      if (flags_ended || *word == "-" || !word->starts_with('-')) {
        add_bare(*word);
      } else if (*word == "--") {
        flags_ended = true;
        if (list_ != nullptr && !list_->is_positional()) list_ = nullptr;
        explicit_words.push_back(*word);
      } else if (add_flag(*word, word + 1 != words.end() ? &word[1] : nullptr)) {
        ++word;
      }
    }
  }

  std::vector<std::string> explicit_words;
  /// Those after the first of a positional list.
  std::vector<std::string> more_paths;

 private:
  const Flag* find(std::string_view word) const {
    const std::string_view name = word.substr(0, word.find('='));
    const auto flag = std::ranges::find_if(flags_, [&](const Flag& own) {
      return name.starts_with('-') && (name == own.name || name == own.short_name);
    });
    return flag != flags_.end() ? &*flag : nullptr;
  }

  /// Whether it takes `next` as its value.
  bool add_flag(const std::string& word, const std::string* next) {
    const Flag* flag = find(word);
    list_ = flag != nullptr && flag->is_path_list ? flag : nullptr;
    const std::size_t equals = word.find('=');
    if (flag == nullptr || flag->is_switch() || equals < word.size() - 1) {
      explicit_words.push_back(word);
      return false;
    }
    const bool takes_next = equals == std::string::npos;
    if (takes_next && (next == nullptr || find(*next) != nullptr)) {
      fail_input("{0} needs a value: {0} {1}", word, flag->placeholder);
    }
    explicit_words.insert(explicit_words.end(), {word.substr(0, equals), takes_next ? *next : ""});
    return takes_next;
  }

  void add_bare(const std::string& word) {
    const Flag* position = open_positions_.empty() ? nullptr : open_positions_.front();
    if (list_ != nullptr && list_->is_positional()) {
      more_paths.push_back(word);
    } else if (list_ != nullptr && (position == nullptr || !position->is_required)) {
      explicit_words.insert(explicit_words.end(), {list_->name, word});
    } else {
      explicit_words.push_back(word);
      list_ = position != nullptr && position->is_path_list ? position : nullptr;
      if (position != nullptr) open_positions_.pop_front();
    }
  }

  const std::deque<Flag>& flags_;
  std::deque<const Flag*> open_positions_;
  /// The list of paths that the last word belonged to.
  const Flag* list_ = nullptr;
};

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

  const WordSorter sorted(flags, words);
  std::vector<std::string> reversed(sorted.explicit_words.rbegin(), sorted.explicit_words.rend());
  Arguments arguments;
  try {
    app.parse(reversed);
  } catch (const CLI::CallForHelp&) {
    arguments.help = true;
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }
  for (std::size_t i = 0; i < flags.size(); ++i) {
    std::vector<std::string>& values = arguments.values.emplace_back(options[i]->results());
    if (flags[i].is_positional() && flags[i].is_path_list) {
      values.insert(values.end(), sorted.more_paths.begin(), sorted.more_paths.end());
    }
  }
  arguments.others = app.remaining();
  std::erase(arguments.others, "--");
  return arguments;
}

}  // namespace graft::cli
