#include "server/openai/fields.h"

#include <fmt/core.h>

#include <cmath>

#include "server/http/connection.h"

namespace graft::server {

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

std::optional<Index> Fields::integer(const std::string& name, Index least, Index most) {
  const Json* value = take(name);
  if (value == nullptr) return std::nullopt;
  // Some clients spell 100 as 100.0.
  const double number = value->is_number() ? value->get<double>() : NAN;
  const bool is_whole = value->is_number_unsigned()
                            ? value->get<Index>() >= 0
                            : value->is_number_integer() ||
                                  (number == std::floor(number) && std::abs(number) < 0x1p63);
  if (!is_whole || value->get<Index>() < least || value->get<Index>() > most) {
    refuse(name, fmt::format("must be a whole number from {} to {}", least, most));
  }
  return value->get<Index>();
}

double Fields::number(const std::string& name, double fallback, double least, double most) {
  const Json* value = take(name);
  if (value == nullptr) return fallback;
  if (!value->is_number() || value->get<double>() < least || value->get<double>() > most) {
    refuse(name, fmt::format("must be a number from {:g} to {:g}", least, most));
  }
  return *value;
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

Json parse_body(std::string_view body) {
  // Windows' tools save it before the text.
  if (body.starts_with("\xEF\xBB\xBF")) body.remove_prefix(3);
  Json object = parse_json(body, "the request's body");
  if (!object.is_object()) throw HttpError(400, "the request's body must be a JSON object");
  return object;
}

}  // namespace graft::server
