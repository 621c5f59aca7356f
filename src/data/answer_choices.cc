#include "data/answer_choices.h"

#include <algorithm>
#include <charconv>

#include "base/json.h"
#include "chat/chat_messages.h"
#include "platform/error.h"

namespace graft {

constexpr std::size_t kLetters = 26;

std::vector<NamedValue> choice_columns(const FieldSet& fields) {
  if (fields.left().size() < 2) return {};
  for (const std::string prefix : {"", "option", "choice", "answer", "op"}) {
    const NamedValue first = fields.find(prefix + 'a');
    // Two columns `a` and `b` are more likely a sum's terms.
    if (!first || !fields.find(prefix + 'b') || (first.name == "a" && !fields.find("c"))) continue;
    std::vector<NamedValue> columns;
    for (char letter = 'a'; letter <= 'j'; ++letter)
      columns.push_back(fields.find(prefix + letter));
    while (!columns.empty() && (!columns.back() || is_blank(*columns.back().value))) {
      columns.pop_back();
    }
    return columns;
  }
  return {};
}

void AnswerChoices::add(const Json& label, const Json& text) {
  const std::size_t index = texts_.size();
  if (!label.is_null()) {
    labels_.push_back(text_of(label, "label"));
  } else {
    labels_.push_back(index < kLetters ? std::string(1, static_cast<char>('A' + index))
                                       : std::to_string(index + 1));
  }
  are_numbers_ = are_numbers_ || text.is_number();
  texts_.push_back(text_of(text, "choices"));
}

AnswerChoices::AnswerChoices(const NamedValue& field) {
  Json given = unwrap_json(*field.value, field.name);
  if (given.is_object() && given.contains("text") && given["text"].is_array()) {
    const Json labels = given.value("label", Json());
    for (const Json& text : given["text"]) {
      add(labels.is_array() && texts_.size() < labels.size() ? labels[texts_.size()] : Json(),
          text);
    }
  } else if (given.is_object()) {
    for (const auto& [label, text] : given.get_ref<const Json::object_t&>()) add(label, text);
  } else if (given.is_array()) {
    for (const Json& choice : given) {
      if (!choice.is_structured()) {
        add({}, choice);
      } else if (choice.contains("text") && choice.size() == 1 + choice.count("label")) {
        add(choice.value("label", Json()), choice["text"]);
      } else {
        fail_input("each of `{}` must be text, or an object of `label` and `text`", field.name);
      }
    }
  } else if (!given.is_null()) {
    fail_input("`{}` must be a list, not {}", field.name, given.type_name());
  }
}

AnswerChoices AnswerChoices::take_from(FieldSet& fields) {
  if (fields.left().empty()) return {};
  const NamedValue list = fields.find(Meaning::Choices);
  AnswerChoices choices;
  if (list && list.value->is_string() && !is_blank(*list.value) &&
      trim_space(list.value->get_ref<const std::string&>()).find_first_of("[{") != 0) {
    // They are listed already.
    choices.labels_.emplace_back();
    choices.texts_.push_back(fields.take(list).value->get<std::string>());
    return choices;
  }
  if (list) return AnswerChoices(fields.take(list));
  for (const NamedValue& column : choice_columns(fields)) {
    choices.add({}, column ? *fields.take(column).value : Json(""));
  }
  return choices;
}

std::string AnswerChoices::line(std::size_t index) const {
  const std::string& label = labels_[index];
  const std::string& text = texts_[index];
  const bool has_label = text.starts_with(label + ". ") || text.starts_with(label + ")") ||
                         text.starts_with("(" + label + ")");
  return label.empty() || has_label ? text : label + ". " + text;
}

std::string AnswerChoices::listed() const {
  std::string text;
  for (std::size_t index = 0; index < texts_.size(); ++index) {
    text += (index == 0 ? "" : "\n") + line(index);
  }
  return text;
}

void AnswerChoices::spell_out(const NamedValue& answer) const {
  Json& value = *answer.value;
  if (empty() || labels_.front().empty() || value.is_structured()) return;
  const std::string text = text_of(value, answer.name);
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  // pandas makes floats of a column with a gap.
  const bool is_whole = error == std::errc() && (*end == '\0' || std::string_view(end) == ".0");
  if (!is_whole || std::ranges::count(labels_, text) > 0) return;
  const auto index = static_cast<std::size_t>(number);
  const bool is_a_choice =
      (value.is_string() || are_numbers_) && std::ranges::count(texts_, text) > 0;
  if (is_a_choice && index >= texts_.size()) return;
  if (number < 0) fail_input("`{}` is {}, so the row has no answer", answer.name, number);
  if (index >= texts_.size()) {
    throw MisreadData(fmt::format(
        "`{}` is {}, but the {} choices are counted from 0; write each answer as a letter, or as "
        "its text",
        answer.name, index, texts_.size()));
  }
  if (is_a_choice && texts_[index] != text) {
    fail_input("`{}` is {}, which could be a choice or the place of one; write it as a letter",
               answer.name, index);
  }
  value = line(index);
}

}  // namespace graft
