#include "chat/answer/call_reader.h"

#include <string>
#include <vector>

#include "base/text_range.h"
#include "chat/answer/parameter_values.h"
#include "platform/error.h"

namespace graft {
namespace {

using Step = CallReader::Step;

std::string_view slice(std::string_view text, TextRange range) {
  return text.substr(range.begin, range.end - range.begin);
}

bool is_arguments_key(std::string_view key) { return key == "arguments" || key == "parameters"; }

// Finds where a JSON object ends, and where its arguments lie, so that they keep the model's own
// spelling of numbers. Checking the rest is left to parse_json.
class ObjectScanner {
 public:
  Step step(std::string_view text) {
    const char byte = text.back();
    if (in_string_) return step_in_string(text);
    if (is_space(byte)) return Step::More;
    if (depth_ == 0 && byte != '{') return Step::Wrong;
    if (depth_ == 1 && key_.end == 0 && byte != '"' && byte != '}') return Step::Wrong;
    if (byte == '"') {
      in_string_ = true;
      string_begin_ = text.size();
    } else if (byte == '{' || byte == '[') {
      if (depth_ <= 1) (depth_ == 0 ? whole_ : member_).begin = text.size() - 1;
      ++depth_;
    } else if (byte == '}' || byte == ']') {
      (--depth_ == 0 ? whole_ : member_).end = text.size();
      if (depth_ == 1 && is_arguments_key(slice(text, key_))) arguments_ = member_;
    }
    // A tag shows that a brace is missing, and the call after it may be whole.
    if (byte == '<') return Step::Wrong;
    return depth_ == 0 ? Step::Done : Step::More;
  }

  TextRange whole() const { return whole_; }
  TextRange arguments() const { return arguments_; }

  /// Whether the object has begun with a key that no call has.
  bool is_foreign() const { return foreign_; }

 private:
  Step step_in_string(std::string_view text) {
    const char byte = text.back();
    if (byte == '\n') return Step::Wrong;
    if (byte == '"' && !escaped_) {
      in_string_ = false;
      const TextRange string{string_begin_, text.size() - 1};
      const std::string_view key = slice(text, string);
      if (key_.end == 0) foreign_ = key != "name" && key != "type" && !is_arguments_key(key);
      if (depth_ == 1) key_ = string;
    }
    escaped_ = byte == '\\' && !escaped_;
    return Step::More;
  }

  std::size_t depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
  bool foreign_ = false;
  std::size_t string_begin_ = 0;
  /// The outer object's last string, and its last object or list.
  TextRange key_{};
  TextRange member_{};
  TextRange whole_{};
  TextRange arguments_{};
};

// Null for anything but a JSON object.
Json object_in(std::string_view text) {
  try {
    Json value = parse_json(text, "a tool call");
    return value.is_object() ? value : Json();
  } catch (const InputError&) {
    return nullptr;
  }
}

std::optional<AnswerPiece> checked_call(std::string_view name, std::string_view arguments,
                                        const OfferedFunctions& functions) {
  if (!functions.contains(name) || object_in(arguments).is_null()) return std::nullopt;
  return AnswerPiece{AnswerPiece::Kind::ToolCall, std::string(arguments), std::string(name)};
}

// Without tags, only the arguments tell a call from an answer that has a "name".
std::optional<AnswerPiece> named_call(std::string_view text, const ObjectScanner& scanner,
                                      bool needs_arguments, const OfferedFunctions& functions) {
  const Json call = object_in(slice(text, scanner.whole()));
  if (!call.contains("name") || !call["name"].is_string()) return std::nullopt;
  const auto& name = call["name"].get_ref<const std::string&>();
  const auto arguments = call.find(call.contains("arguments") ? "arguments" : "parameters");
  if (arguments == call.end()) {
    if (needs_arguments || call.size() > 1) return std::nullopt;
    return checked_call(name, "{}", functions);
  }
  // Some models quote their arguments, as OpenAI's messages do.
  if (arguments->is_string()) {
    return checked_call(name, dump_json(object_in(arguments->get<std::string>())), functions);
  }
  return checked_call(name, slice(text, scanner.arguments()), functions);
}

/// Expects one marker, after any white space.
class MarkerReader {
 public:
  explicit MarkerReader(std::string_view marker) : marker_(marker) {}

  Step step(char byte) {
    if (matched_ == 0 && is_space(byte)) return Step::More;
    if (byte != marker_[matched_]) return Step::Wrong;
    return ++matched_ == marker_.size() ? Step::Done : Step::More;
  }

 private:
  std::string_view marker_;
  std::size_t matched_ = 0;
};

class TaggedJsonReader : public CallReader {
 public:
  Step step(std::string_view text) override {
    if (part_ == Part::Closing) return closing_.step(text.back());
    const Step step = part_ == Part::Opening ? opening_.step(text.back()) : object_.step(text);
    if (step != Step::Done) return step;
    part_ = part_ == Part::Opening ? Part::Object : Part::Closing;
    return Step::More;
  }

  std::optional<AnswerPiece> call(std::string_view text,
                                  const OfferedFunctions& functions) const override {
    return named_call(text, object_, false, functions);
  }

 private:
  enum class Part : std::uint8_t { Opening, Object, Closing };

  Part part_ = Part::Opening;
  MarkerReader opening_{kBeginCall};
  ObjectScanner object_;
  MarkerReader closing_{kEndCall};
};

class BareJsonReader : public CallReader {
 public:
  Step step(std::string_view text) override {
    const Step step = object_.step(text);
    return object_.is_foreign() ? Step::Wrong : step;
  }

  std::optional<AnswerPiece> call(std::string_view text,
                                  const OfferedFunctions& functions) const override {
    return named_call(text, object_, true, functions);
  }

 private:
  ObjectScanner object_;
};

class AddressedReader : public CallReader {
 public:
  Step step(std::string_view text) override {
    if (text.size() <= kCallAddress.size())
      return kCallAddress.starts_with(text) ? Step::More : Step::Wrong;
    if (name_end_ == 0) {
      if (is_function_name_byte(text.back())) return Step::More;
      name_end_ = text.size() - 1;
    }
    return object_.step(text);
  }

  std::optional<AnswerPiece> call(std::string_view text,
                                  const OfferedFunctions& functions) const override {
    return checked_call(slice(text, {kCallAddress.size(), name_end_}), slice(text, object_.whole()),
                        functions);
  }

 private:
  std::size_t name_end_ = 0;
  ObjectScanner object_;
};

class ParameterCallReader : public CallReader {
 public:
  Step step(std::string_view text) override {
    const std::string_view part = text.substr(part_begin_);
    switch (part_) {
      case Part::Opening:
        return part == kBeginCall ? begin(Part::Function, text) : expect(kBeginCall, part);
      case Part::Function:
        if (skip_space(part)) return Step::More;
        return part == kBeginFunction ? begin(Part::Name, text) : expect(kBeginFunction, part);
      case Part::Name:
        if (part.back() != '>')
          return is_function_name_byte(part.back()) ? Step::More : Step::Wrong;
        name_ = part.substr(0, part.size() - 1);
        return begin(Part::Next, text);
      case Part::Next:
        if (skip_space(part)) return Step::More;
        if (part == kBeginParameter) return begin(Part::Key, text);
        if (part == kEndFunction) return begin(Part::Closing, text);
        return expect(part.starts_with("</") ? kEndFunction : kBeginParameter, part);
      case Part::Key:
        if (part.back() != '>') return Step::More;
        parameters_.push_back({.key = std::string(part.substr(0, part.size() - 1))});
        return begin(Part::Value, text);
      case Part::Value:
        if (!part.ends_with(kEndParameter)) return Step::More;
        parameters_.back().value = value_in(part);
        return begin(Part::Next, text);
      case Part::Closing:
        if (skip_space(part)) return Step::More;
        return part == kEndCall ? Step::Done : expect(kEndCall, part);
    }
    return Step::Wrong;
  }

  std::optional<AnswerPiece> call(std::string_view /*text*/,
                                  const OfferedFunctions& functions) const override {
    const auto function = functions.find(name_);
    if (function == functions.end()) return std::nullopt;
    std::string arguments;
    for (const Parameter& parameter : parameters_) {
      if (!arguments.empty()) arguments += ", ";
      arguments += dump_json(parameter.key) + ": ";
      arguments += parameter_as_json(function->second, parameter.key, parameter.value);
    }
    return AnswerPiece{AnswerPiece::Kind::ToolCall, "{" + arguments + "}", name_};
  }

 private:
  enum class Part : std::uint8_t { Opening, Function, Name, Next, Key, Value, Closing };

  struct Parameter {
    std::string key;
    std::string value;
  };

  static Step expect(std::string_view marker, std::string_view part) {
    return marker.starts_with(part) ? Step::More : Step::Wrong;
  }

  // Only the line ends that the template adds are taken off, since a value may be indented code.
  static std::string_view value_in(std::string_view part) {
    part.remove_suffix(kEndParameter.size());
    return part.substr(part.starts_with('\n') ? 1 : 0);
  }

  Step begin(Part part, std::string_view text) {
    part_ = part;
    part_begin_ = text.size();
    return Step::More;
  }

  bool skip_space(std::string_view part) {
    if (!is_space(part.front())) return false;
    ++part_begin_;
    return true;
  }

  Part part_ = Part::Opening;
  std::size_t part_begin_ = 0;
  std::string name_;
  std::vector<Parameter> parameters_;
};

}  // namespace

std::unique_ptr<CallReader> make_call_reader(CallSyntax syntax) {
  if (syntax == CallSyntax::TaggedParameters) return std::make_unique<ParameterCallReader>();
  if (syntax == CallSyntax::TaggedJson) return std::make_unique<TaggedJsonReader>();
  if (syntax == CallSyntax::BareJson) return std::make_unique<BareJsonReader>();
  ensure(syntax == CallSyntax::Addressed, "a syntax whose arguments are JSON");
  return std::make_unique<AddressedReader>();
}

}  // namespace graft
