#include "base/json.h"

#include <unordered_map>
#include <utility>
#include <vector>

#include "base/error.h"

namespace graft {
namespace {

// The library's own builder searches an ordered object at every insertion, which takes minutes on
// a vocabulary, and it has no limit on depth.
class Builder {
 public:
  explicit Builder(std::string_view source) : source_(source) {}

  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(Json::number_integer_t value) { return add(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }

  bool key(std::string& name) {
    open_.back().keys.push_back(std::move(name));
    return true;
  }

  bool end_array() {
    Json array(std::move(open_.back().values));
    open_.pop_back();
    return add(std::move(array));
  }

  bool end_object() {
    Container members = std::move(open_.back());
    open_.pop_back();
    Json::object_t object;
    Json::object_t::Container& pairs = object;
    pairs.reserve(members.keys.size());
    std::unordered_map<std::string_view, std::size_t> places(members.keys.size());
    for (std::size_t i = 0; i < members.keys.size(); ++i) {
      const auto [place, is_new] = places.try_emplace(members.keys[i], pairs.size());
      if (is_new) pairs.emplace_back(members.keys[i], nullptr);
      pairs[place->second].second = std::move(members.values[i]);
    }
    return add(Json(std::move(object)));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) {
    constexpr std::size_t kMaxQuoted = 200;
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    fail_input("{}: not valid JSON: {}", source_, cause.substr(0, kMaxQuoted));
  }

 private:
  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool open() {
    if (open_.size() == kMaxJsonDepth) {
      fail_input("{}: JSON is nested deeper than the limit of {} levels", source_, kMaxJsonDepth);
    }
    open_.emplace_back();
    return true;
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else {
      open_.back().values.push_back(std::move(value));
    }
    return true;
  }

  std::string_view source_;
  std::vector<Container> open_;
  Json root_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  Builder builder(source);
  Json::sax_parse(text, &builder);
  return builder.take();
}

Json read_json_object(const Path& path) {
  Json value = parse_json(read_file(path, kMaxJsonFileBytes), path.string());
  if (!value.is_object()) {
    fail_input("{}: expected a JSON object, found {}", path.string(), value.type_name());
  }
  return value;
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace graft
