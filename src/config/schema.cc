#include "config/schema.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "platform/error.h"

namespace graft::config {
namespace {

std::string as_typed(const Json& value) {
  if (value.is_null() || value.is_boolean()) return value == true ? "on" : "";
  if (value.is_number()) return fmt::to_string(value.get<double>());
  if (value.is_string()) return value;
  std::string items;
  for (const Json& item : value) items += (items.empty() ? "" : ",") + as_typed(item);
  return items;
}

}  // namespace

Range from_to(std::int64_t min, std::int64_t max) {
  return {fmt::format("from {} to {}", min, max), [=](double x) { return x >= min && x <= max; }};
}

Range at_least(int min) {
  return {fmt::format("{} or more", min), [=](double x) { return x >= min; }};
}

Range above_zero() {
  return {"above 0", [](double x) { return x > 0; }};
}

Range fraction() {
  return {"at least 0 and below 1", [](double x) { return x >= 0 && x < 1; }};
}

Range in_f32(const Range& range) {
  return {range.text, [range](float x) { return std::isfinite(x) && range.holds(x); }};
}

Option& Option::resolves_to(const Json& value) {
  return with(recorded, value).by_default(as_typed(value));
}

std::string Option::spelling() const { return is_positional ? name : option(name); }

void Option::take(std::string_view text, std::string_view place) try {
  set(text);
  given = true;
} catch (const InputError& error) {
  fail_input("{}: {}", place, error.what());
}

void Option::take_list(std::span<const std::string> items, std::string_view place) {
  if (is_repeatable) {
    for (const std::string& item : items) take(item, place);
  } else if (contains(placeholder, ",")) {
    take(fmt::to_string(fmt::join(items, ",")), place);
  } else {
    fail_input("{} takes one value, not a list; quote text that has brackets", place);
  }
}

Option& Schema::add_field(std::string_view usage, Field target, std::string_view help) {
  Option& added = options_.emplace_back(Option{std::move(target)});
  const std::size_t space = usage.find(' ');
  added.is_positional = !usage.starts_with("--");
  added.name = usage.substr(0, space).substr(added.is_positional ? 0 : 2);
  added.placeholder = space == std::string_view::npos ? added.words : usage.substr(space + 1);
  if (added.placeholder == "JSON") added.type = "str | Mapping[str, Any]";
  added.help = help;
  added.section = section_;
  return added.resolves_to(added.get());
}

Option* Schema::find(std::string_view key) {
  const std::string name =
      replace_all(lower_case(key.substr(key.starts_with("--") ? 2 : 0)), "_", "-");
  const auto found = std::ranges::find_if(
      options_, [&](const Option& entry) { return lower_case(entry.name) == name; });
  return found != options_.end() ? &*found : nullptr;
}

bool Schema::given(std::string_view name) {
  const Option* entry = find(name);
  ensure(entry != nullptr, "an option that was added");
  return entry->given;
}

void Schema::refuse_if_given(std::string_view name, std::string_view when) {
  if (given(name))
    fail_input("{} has no effect {}; leave it out", option(name), spell_options(when));
}

void Schema::check_ranges() const {
  for (const Option& entry : options_) {
    if (!entry.range.holds) continue;
    // Null has no items, and a number is its own.
    for (const double value : entry.get()) {
      if (std::isfinite(value) && entry.range.holds(value)) continue;
      fail_input("{} must be {}", entry.spelling(), entry.range.text);
    }
  }
}

}  // namespace graft::config
