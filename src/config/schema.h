#pragma once

#include <deque>
#include <span>

#include "config/field.h"

// An option is a field of a public struct, and one entry:
//
//     run.add(kFixed, "--clip NORM", o.clip, "The max gradient norm").in(at_least(0));
//
// That gives the flag, the YAML key, the Python keyword, the default, the check and what a resumed
// run may change. scripts/options.py writes Python's stubs and the manual's tables from it.
namespace graft::config {

enum class Resume {
  /// It decides the result, so run.json keeps it and a resumed run must repeat it.
  Fixed,
  /// It says what is read, and how. It may change if the weights and tokens to train on do not.
  Input,
  /// It may change, but ranks would wait for one another in vain if they differed.
  SameOnRanks,
  Free,
};
inline constexpr Resume kFixed = Resume::Fixed, kInput = Resume::Input,
                        kSameOnRanks = Resume::SameOnRanks, kFree = Resume::Free;

/// The finite numbers that an option takes. `text` ends the sentence "It must be ...".
struct Range {
  std::string text;
  std::function<bool(double)> holds;
};
Range from_to(std::int64_t min, std::int64_t max);
Range at_least(int min);
Range above_zero();
Range fraction();
/// For a value that is used in f32, where rounding may take it out of the range.
Range in_f32(const Range& range);

struct Option : Field {
  /// "rank", or "MODEL" for a positional argument.
  std::string name;
  /// Such as "N". Empty for a switch and a positional argument.
  std::string placeholder;
  std::string help;
  std::string section;
  /// For the help. It is the variable's first value, unless `by_default` says more.
  std::string default_text;
  Range range;
  /// Only a training run's options have one.
  std::optional<Resume> resume;
  /// What run.json and other ranks are told: the variable's value when the entry was made.
  Json recorded;
  bool is_recorded = true;
  /// Another way to say the same thing. If that is given, this one's YAML key is set aside.
  std::string alternative;
  bool is_positional = false;
  bool is_required = false;
  bool given = false;

  Option& in(Range allowed) { return with(range, std::move(allowed)); }
  Option& by_default(std::string_view text) { return with(default_text, text); }
  Option& required() { return with(is_required, true).by_default(""); }
  Option& instead_of(std::string_view other) { return with(alternative, other); }
  Option& in_python(std::string_view own_type) { return with(type, own_type); }
  Option& not_in_python() { return in_python(""); }
  /// For a variable that leaves its default to other code: the value in effect.
  Option& resolves_to(const Json& value);
  Option& recorded_if(bool applies) { return with(is_recorded, applies); }
  /// Runs from before an option was added lack its key, so its default must be recorded as null.
  Option& null_if(bool is_default) { return is_default ? with(recorded, nullptr) : *this; }

  /// As the front end writes it.
  std::string spelling() const;
  /// These throw InputError, which begins with `place`.
  void take(std::string_view text, std::string_view place);
  void take_list(std::span<const std::string> items, std::string_view place);

  template <class Member, class Value>
  Option& with(Member& member, Value&& value) {
    member = std::forward<Value>(value);
    return *this;
  }
};

/// Options, each bound to a variable that must outlive its use.
class Schema {
 public:
  /// Later options are listed under this title.
  void section(std::string title) { section_ = std::move(title); }

  /// `usage` is "MODEL", "--json" or "--rank N". `target` is a variable or a Field.
  template <class Target>
  Option& add(std::string_view usage, Target&& target, std::string_view help) {
    return add_field(usage, field(std::forward<Target>(target)), help);
  }

  std::deque<Option>& options() { return options_; }
  /// "max-length", "max_length" and "--Max-Length" are one key. Null if there is no such option.
  Option* find(std::string_view key);
  /// Whether a front end or the config file set it.
  bool given(std::string_view name);
  /// Throws InputError if it was given, saying that it has no effect `when`.
  void refuse_if_given(std::string_view name, std::string_view when);
  /// Throws InputError for a variable whose value is out of range, whoever set it.
  void check_ranges() const;

 private:
  Option& add_field(std::string_view usage, Field target, std::string_view help);

  std::string section_ = "Options";
  std::deque<Option> options_;
};

/// A view for the options that a training run has. None can be added without its rule.
class RunSchema {
 public:
  RunSchema(Schema& schema) : schema_(schema) {}  // NOLINT(google-explicit-constructor)

  void section(std::string title) { schema_.section(std::move(title)); }

  template <class Target>
  Option& add(Resume rule, std::string_view usage, Target&& target, std::string_view help) {
    Option& added = schema_.add(usage, std::forward<Target>(target), help);
    return added.with(added.resume, rule);
  }

 private:
  Schema& schema_;
};

}  // namespace graft::config
