#include "data/row_errors.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "base/json.h"
#include "platform/error.h"

namespace graft {
namespace {

std::string names_among(const std::vector<NamedValue>& fields) {
  std::vector<std::string> names;
  for (const NamedValue& field : fields) names.emplace_back(field.name);
  return names.empty() ? "no field with a value" : list_names(names);
}

std::string names_in(const Json& row) {
  std::vector<NamedValue> fields;
  for (const auto& [name, value] : row.get_ref<const Json::object_t&>()) {
    if (!value.is_null()) fields.push_back({name});
  }
  return names_among(fields);
}

std::string_view partner_of(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kPartners = {
      {{"prompt", "completion"},
       {"instruction", "output"},
       {"question", "answer"},
       {"query", "response"},
       {"problem", "solution"}}};
  for (const auto& [prompt, answer] : kPartners) {
    if (fold_name(name) == prompt) return answer;
    if (fold_name(name) == answer) return prompt;
  }
  return row_names().find(name).meaning >= Meaning::Answer ? "prompt" : "completion";
}

}  // namespace

void refuse_missing_column(std::string_view name, std::string_view source, const FieldSet& fields) {
  fail_input("the row has no `{:.80}`, which {} names; it has {}", name, option(source),
             names_among(fields.left()));
}

void refuse_half_pair(std::string_view given, const Json& row) {
  fail_input(
      "the row has `{:.40}` but no `{}`; it has {}, and @prompt-column and @completion-column "
      "can name any two fields",
      given, partner_of(given), names_in(row));
}

void refuse_candidates(const std::vector<NamedValue>& candidates, std::string_view source) {
  fail_input("{} is needed as well, since it could be any of {}", option(source),
             names_among(candidates));
}

void refuse_unknown_row(const FieldSet& fields, const Json& row) {
  for (const Meaning half : {Meaning::Prompt, Meaning::Answer, Meaning::Input}) {
    if (const NamedValue given = fields.find(half)) refuse_half_pair(given.name, row);
  }
  if (const NamedValue messages = fields.find(Meaning::Messages)) {
    fail_input("`{}` must be a list of messages, not {}", messages.name,
               messages.value->type_name());
  }
  const std::string found = names_among(fields.left());
  for (const NamedValue& field : fields.left()) {
    const Json& value = *field.value;
    if (!value.is_array() || value.empty() || !value.front().is_object()) continue;
    fail_input(
        "the row has {}, of which none is known; if `{:.40}` holds the rows, make that list the "
        "whole file, and if it holds a conversation, name it `messages`",
        found, field.name);
  }
  const auto is_object = [](const NamedValue& field) { return field.value->is_object(); };
  if (fields.left().size() > 1 && std::ranges::all_of(fields.left(), is_object)) {
    fail_input("the row has {}, which are all objects; if those are the rows, save them as a list",
               found);
  }
  fail_input(
      "the row has {}; name two fields with @prompt-column and @completion-column, or use "
      "`messages`, `prompt` + `completion`, `text` or `input_ids`",
      found);
}

void refuse_text_with_answer(std::string_view text, const FieldSet& fields) {
  std::vector<NamedValue> telling;
  std::vector<NamedValue> unknown;
  for (const NamedValue& field : fields.left()) {
    const Meaning meaning = field.entry.meaning;
    if (is_blank(*field.value)) continue;
    if (meaning == Meaning::Role) {
      fail_input(
          "the row has `{}` beside `{}`, so it is one message; put each conversation's in a list "
          "named `messages`. To train the text alone, add @ignore-fields={}",
          text, field.name, shell_word(field.name));
    }
    if (meaning == Meaning::Answer || meaning == Meaning::Label || meaning == Meaning::Topic ||
        meaning == Meaning::Prompt || meaning == Meaning::Input) {
      telling.push_back(field);
    } else if (meaning == Meaning::Unknown && !field.value->is_object()) {
      unknown.push_back(field);
    }
  }
  // A corpus has many columns of statistics, and a labelled set just one more than its text.
  if (telling.empty() && unknown.size() == 1) telling = unknown;
  if (telling.empty()) return;
  std::string all;
  for (const NamedValue& field : telling) all += (all.empty() ? "" : ",") + std::string(field.name);
  const NamedValue& other = telling.front();
  const bool asks = other.entry.meaning == Meaning::Prompt || other.entry.meaning == Meaning::Input;
  fail_input(
      "the row has `{}` beside `{:.40}`, which looks like its {}. To train the pair, add "
      "@prompt-column={} @completion-column={}. To train the text alone, add @ignore-fields={}",
      text, other.name, asks ? "question" : "answer", shell_word(asks ? other.name : text),
      shell_word(asks ? text : other.name), shell_word(all));
}

void refuse_media_tags(std::string_view text, const FieldAudit& audit) {
  if (text.find("</") == std::string_view::npos) return;
  for (const std::string_view tag : {"img", "video", "audio"}) {
    const std::string opening = fmt::format("<{}>", tag);
    const std::size_t begin = text.find(opening);
    if (begin == std::string_view::npos || audit.ignores(tag)) continue;
    const std::string_view rest = text.substr(begin + opening.size());
    const std::string_view file = rest.substr(0, rest.find_first_of("< \n"));
    const std::size_t dot = file.rfind('.');
    if (dot == std::string_view::npos || dot + 1 == file.size() ||
        !rest.substr(file.size()).starts_with(fmt::format("</{}>", tag))) {
      continue;
    }
    fail_input(
        "it names a file in <{0}> tags, which means images, audio or video, and only text is "
        "supported. To train the tags as text, add @ignore-fields={0}",
        tag);
  }
}

}  // namespace graft
