#include "families/config.h"

#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include "base/json.h"
#include "platform/error.h"

namespace graft {
namespace {

bool is_truthy(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number()) return value.get<double>() != 0;
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.empty();
}

// Some writers spell 4096 as 4096.0.
std::optional<Index> as_integer(const Json& value) {
  if (!value.is_number()) return {};
  if (value.is_number_integer()) {
    const auto exact = value.get<Index>();
    return value.is_number_unsigned() && exact < 0 ? std::nullopt : std::optional(exact);
  }
  const auto number = value.get<double>();
  if (number != std::floor(number) || std::abs(number) > 0x1p53) return {};
  return static_cast<Index>(number);
}

std::span<const Json> as_list(const Json* value) {
  if (value == nullptr) return {};
  if (value->is_array()) return value->get_ref<const Json::array_t&>();
  return {value, 1};
}

}  // namespace

Config Config::read(const Path& file) { return parse(read_file(file, kMaxBytes), file.string()); }

Config Config::parse(std::string_view text, std::string source) {
  Config config;
  config.object_ = std::make_shared<const Json>(parse_json(text, source));
  if (!config.object_->is_object()) {
    fail_input("{}: expected a JSON object, found {}", source, config.object_->type_name());
  }
  config.source_ = std::move(source);
  return config;
}

const Json* Config::find(std::string_view key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Config::is_null(std::string_view key) const { return object_->contains(key) && !has(key); }

bool Config::is_set(std::string_view key) const { return has(key) && is_truthy(*find(key)); }

bool Config::is_text(std::string_view key) const { return has(key) && find(key)->is_string(); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& entry : object_->get_ref<const Json::object_t&>()) keys.push_back(entry.first);
  return keys;
}

std::vector<std::string> Config::set_keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object_->get_ref<const Json::object_t&>()) {
    if (is_truthy(value)) keys.push_back(key);
  }
  return keys;
}

bool Config::flag(std::string_view key, bool fallback) const {
  const Json* value = find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse(key, "but must be true or false");
  return value->get<bool>();
}

Index Config::size(std::string_view key, Index fallback, Index limit) const {
  const Index value = integer(key, fallback);
  if (value < 1 || value > limit) refuse(key, fmt::format("but must be from 1 to {}", limit));
  return value;
}

Index Config::integer(std::string_view key, Index fallback) const {
  if (!has(key)) return fallback;
  const std::optional<Index> value = as_integer(*find(key));
  if (!value) refuse(key, "but must be a whole number");
  return *value;
}

double Config::number(std::string_view key, std::optional<double> fallback) const {
  const Json* value = find(key);
  if (value == nullptr && fallback) return *fallback;
  if (value == nullptr || !value->is_number()) refuse(key, "but must be a number");
  const auto number = value->get<double>();
  if (std::abs(number) > std::numeric_limits<float>::max()) refuse(key, "which is too large");
  return number;
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value < std::numeric_limits<float>::min()) refuse(key, "but must be above zero");
  return value;
}

std::string Config::text(std::string_view key, std::string_view fallback) const {
  if (!has(key)) return std::string(fallback);
  if (!is_text(key)) refuse(key, "but must be a string");
  return find(key)->get<std::string>();
}

std::vector<std::string> Config::texts(std::string_view key) const {
  std::vector<std::string> texts;
  for (const Json& item : as_list(find(key))) {
    if (!item.is_string()) refuse(key, "but must be a list of strings");
    texts.push_back(item.get<std::string>());
  }
  return texts;
}

std::vector<Index> Config::integers(std::string_view key) const {
  std::vector<Index> integers;
  for (const Json& item : as_list(find(key))) {
    const std::optional<Index> value = as_integer(item);
    if (!value) refuse(key, "but must be a list of whole numbers");
    integers.push_back(*value);
  }
  return integers;
}

std::vector<double> Config::positives(std::string_view key) const {
  std::vector<double> numbers;
  for (const Json& item : as_list(find(key))) {
    const double number = item.is_number() ? item.get<double>() : 0;
    if (number < std::numeric_limits<float>::min() || number > std::numeric_limits<float>::max()) {
      refuse(key, "but must be a list of numbers above zero");
    }
    numbers.push_back(number);
  }
  return numbers;
}

Config Config::section(std::string_view key) const {
  const Json* value = find(key);
  if (value != nullptr && !value->is_object()) refuse(key, "but must be an object");
  Config section = *this;
  section.object_ = value == nullptr ? std::make_shared<const Json>(Json::object())
                                     : std::shared_ptr<const Json>(object_, value);
  section.path_ += fmt::format("{}.", key);
  return section;
}

void Config::refuse(std::string_view key, std::string_view reason) const {
  fail_input("{}: '{}{:.200}' is {:.200}, {}", source_, path_, key,
             has(key) ? dump_json(*find(key)) : "not given", reason);
}

}  // namespace graft
