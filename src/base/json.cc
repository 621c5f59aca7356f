#include "base/json.h"

#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "platform/error.h"

namespace graft {
namespace {

// The library's own builder searches an ordered object at every insertion, which takes minutes on
// a vocabulary, and it has no limit on depth.
class Builder {
 public:
  explicit Builder(std::string_view source) : source_(source) {}

  Json take() { return std::move(values_.back()); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(Json::number_integer_t value) { return add(value); }
  bool number_unsigned(Json::number_unsigned_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  // Copied, so that the lexer keeps its buffer and need not grow a new one letter by letter.
  bool string(const std::string& value) { return add(value); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }

  bool key(const std::string& name) {
    keys_.push_back(name);
    return true;
  }

  bool end_array() {
    const std::span<Json> members = open_members();
    return close(
        Json::array_t(std::move_iterator(members.begin()), std::move_iterator(members.end())));
  }

  bool end_object() {
    constexpr std::size_t kMaxSearched = 16;
    const std::span<Json> members = open_members();
    const std::span<std::string> keys = std::span(keys_).last(members.size());
    Json::object_t object;
    Json::object_t::Container& pairs = object;
    pairs.reserve(keys.size());
    std::unordered_map<std::string_view, std::size_t> places;
    if (keys.size() > kMaxSearched) places.reserve(keys.size());
    for (std::size_t i = 0; i < keys.size(); ++i) {
      const std::size_t place = keys.size() > kMaxSearched
                                    ? places.try_emplace(keys[i], pairs.size()).first->second
                                    : object.find(keys[i]) - object.begin();
      if (place == pairs.size()) pairs.emplace_back(keys[i], nullptr);
      pairs[place].second = std::move(members[i]);
    }
    keys_.resize(keys_.size() - keys.size());
    return close(std::move(object));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) {
    constexpr std::size_t kMaxQuoted = 200;
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    fail_input("{}: not valid JSON: {}", source_, cause.substr(0, kMaxQuoted));
  }

 private:
  bool open() {
    if (open_.size() == kMaxJsonDepth) {
      fail_input("{}: JSON is nested deeper than the limit of {} levels", source_, kMaxJsonDepth);
    }
    open_.push_back(values_.size());
    return true;
  }

  std::span<Json> open_members() { return std::span(values_).subspan(open_.back()); }

  bool close(Json container) {
    values_.resize(open_.back());
    open_.pop_back();
    return add(std::move(container));
  }

  bool add(Json value) {
    values_.push_back(std::move(value));
    return true;
  }

  std::string_view source_;
  /// The members of all open containers, and where each container's begin.
  std::vector<std::string> keys_;
  std::vector<Json> values_;
  std::vector<std::size_t> open_;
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
