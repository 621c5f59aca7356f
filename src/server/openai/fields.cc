#include "server/openai/fields.h"

#include <fmt/core.h>

#include <cmath>

#include "server/http/connection.h"

namespace graft::server {
namespace {

// Each value but the outermost follows a comma or an opening bracket.
Index count_values(std::string_view json) {
  Index values = 0;
  bool in_string = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    const char letter = json[at];
    if (letter == '\\') ++at;
    if (letter == '"') in_string = !in_string;
    if (!in_string && (letter == ',' || letter == '[' || letter == '{')) ++values;
  }
  return values;
}

}  // namespace

Fields::Fields(const Json& object, std::string prefix)
    : object_(object), prefix_(std::move(prefix)) {}

const Json* Fields::take(const std::string& name) {
  taken_.insert(name);
  const auto found = object_.find(name);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

const Json& Fields::required(const std::string& name) {
  const Json* value = take(name);
  if (value == nullptr) refuse(name, "is missing");
  return *value;
}

std::string Fields::text(const std::string& name) {
  const Json& value = required(name);
  if (!value.is_string()) refuse(name, "must be a string");
  return value;
}

bool Fields::flag(const std::string& name) {
  const Json* value = take(name);
  if (value != nullptr && !value->is_boolean()) refuse(name, "must be true or false");
  return value != nullptr && value->get<bool>();
}

std::optional<Index> Fields::integer(const std::string& name, Index min, Index max) {
  const Json* value = take(name);
  if (value == nullptr) return std::nullopt;
  // Some clients spell 100 as 100.0.
  const double number = value->is_number() ? value->get<double>() : NAN;
  const bool is_whole = value->is_number_unsigned()
                            ? value->get<Index>() >= 0
                            : value->is_number_integer() ||
                                  (number == std::floor(number) && std::abs(number) < 0x1p63);
  if (!is_whole || value->get<Index>() < min || value->get<Index>() > max) {
    refuse(name, fmt::format("must be a whole number from {} to {}", min, max));
  }
  return value->get<Index>();
}

std::optional<double> Fields::number(const std::string& name, double min, double max) {
  const Json* value = take(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || value->get<double>() < min || value->get<double>() > max) {
    refuse(name, fmt::format("must be a number from {:g} to {:g}", min, max));
  }
  return value->get<double>();
}

void Fields::allow_only(const std::string& name, std::string_view neutral) {
  const Json* value = take(name);
  if (value != nullptr && *value != parse_json(neutral, name)) {
    refuse(name, fmt::format("is not supported, except as {}", neutral));
  }
}

void Fields::refuse_others() const {
  for (const auto& [name, value] : object_.get_ref<const Json::object_t&>()) {
    if (!value.is_null() && !taken_.contains(name)) refuse(name, "is not a supported parameter");
  }
}

void Fields::refuse(const std::string& name, std::string_view problem) const {
  const std::string param = fmt::format("{}{:.100}", prefix_, name);
  throw HttpError(400, fmt::format("`{}` {}", param, problem), param);
}

Json parse_body(std::string_view body, Index max_values) {
  if (std::ssize(body) > max_values && count_values(body) > max_values) {
    throw HttpError(400, fmt::format("a request may have {} JSON values, token ids included; "
                                     "send fewer or shorter prompts",
                                     max_values));
  }
  // Windows' tools save it before the text.
  if (body.starts_with("\xEF\xBB\xBF")) body.remove_prefix(3);
  Json object = parse_json(body, "the request's body");
  if (!object.is_object()) throw HttpError(400, "the request's body must be a JSON object");
  return object;
}

}  // namespace graft::server
