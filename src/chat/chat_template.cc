#include "chat/chat_template.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <ctime>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "jinja/interpreter.h"
#include "jinja/parser.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr const char* kTimeFormat = "%Y-%m-%dT%H:%M:%S";

std::tm now() {
  std::tm fields{};
  const char* pinned = std::getenv("SOURCE_DATE_EPOCH");
  if (pinned == nullptr || *pinned == '\0') {
    const std::time_t seconds = std::time(nullptr);
    ::localtime_r(&seconds, &fields);
    return fields;
  }
  const std::string_view text = pinned;
  std::time_t seconds = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (error != std::errc() || *end != '\0' || ::gmtime_r(&seconds, &fields) == nullptr) {
    fail_input("SOURCE_DATE_EPOCH is `{}`; set it to the seconds since 1970, or unset it", text);
  }
  return fields;
}

// strptime works out the day of the week and of the year, and takes no lock as timegm would.
std::tm parse_time(const Json& given) {
  std::tm fields{};
  const char* end = given.is_string() ? ::strptime(given.get_ref<const std::string&>().c_str(),
                                                   kTimeFormat, &fields)
                                      : nullptr;
  if (end == nullptr || *end != '\0') {
    fail_input("`{}` must be a time such as \"2025-01-31T09:30:00\"", ChatTemplate::kTimeVariable);
  }
  return fields;
}

}  // namespace

struct ChatTemplate::Program {
  std::string name;
  std::unique_ptr<const jinja::Program> syntax;
  /// When the template was parsed, if it reads the date.
  std::optional<std::tm> time;
};

ChatTemplate::ChatTemplate(std::string_view source, std::string name) {
  Program program{std::move(name)};
  try {
    program.syntax = jinja::parse(source);
  } catch (const InputError& error) {
    fail_input("{}: {}", program.name, error.what());
  }
  const auto& names = program.syntax->variables;
  if (std::find(names.begin(), names.end(), "strftime_now") != names.end()) program.time = now();
  program_ = std::make_shared<const Program>(std::move(program));
}

std::string ChatTemplate::render(const Json& variables) const {
  std::tm time = program_->time.value_or(std::tm{});
  if (reads_date() && variables.contains(kTimeVariable))
    time = parse_time(variables[kTimeVariable]);
  try {
    return jinja::render(*program_->syntax, variables, time);
  } catch (const InputError& error) {
    fail_input("{}: {}", program_->name, error.what());
  }
}

bool ChatTemplate::reads_date() const { return program_->time.has_value(); }

std::string ChatTemplate::current_time(std::optional<std::time_t> pinned) {
  std::tm fields{};
  // SOURCE_DATE_EPOCH wins over a pinned time, as it does over the present.
  if (!pinned || std::getenv("SOURCE_DATE_EPOCH") != nullptr) {
    fields = now();
  } else if (::localtime_r(&*pinned, &fields) == nullptr) {
    fail_input("{} is not a time", *pinned);
  }
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), kTimeFormat, &fields)};
}

}  // namespace graft
