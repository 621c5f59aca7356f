#include <string>
#include <vector>

#include "chat/answer/call_reader.h"
#include "chat/answer/parameter_values.h"

namespace graft {
namespace {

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

std::unique_ptr<CallReader> make_parameter_call_reader() {
  return std::make_unique<ParameterCallReader>();
}

}  // namespace graft
