#include "chat/conversation/field_set.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <set>
#include <tuple>

#include "base/json.h"
#include "base/strings.h"
#include "chat/chat_messages.h"
#include "platform/error.h"

namespace graft {
namespace {

constexpr std::size_t kMaxListedFields = 64;

bool is_verdict(const Json& value) {
  if (!value.is_string()) return value.is_boolean();
  const std::string word = lower_case(trim_space(value.get_ref<const std::string&>()).substr(0, 6));
  return word == "true" || word == "false";
}

/// A true or false `label` is how KTO's data marks good and bad answers.
Meaning meaning_of(const NamedValue& field) {
  const Meaning meaning = field.entry.meaning;
  return meaning == Meaning::Label && is_verdict(*field.value) ? Meaning::Preference : meaning;
}

bool is_on_answer_side(Meaning meaning) {
  return meaning >= Meaning::Answer && meaning <= Meaning::OtherMask;
}

bool matters(Meaning meaning, RowUse use) {
  if (use == RowUse::Request) return meaning == Meaning::Media;
  if (is_on_answer_side(meaning)) return use == RowUse::Training;
  return meaning > Meaning::Topic && meaning < Meaning::Role;
}

std::string_view objection_to(Meaning meaning) {
  switch (meaning) {
    case Meaning::Media:
      return "which means images, audio or video, and only text is supported";
    case Meaning::Preference:
      return "which means preference data; a row has one answer, so give each answer a row of its "
             "own";
    case Meaning::Label:
      return "which may be the answer, or a verdict on it; @completion-column names the answer";
    case Meaning::Answer:
      return "which could be the answer too; @completion-column names the one to train";
    case Meaning::Weight:
    case Meaning::Masked:
    case Meaning::Offsets:
    case Meaning::OtherMask:
      return "which may say what is trained, in a way that Graft does not know";
    case Meaning::Context:
    case Meaning::Prompt:
    case Meaning::Input:
    case Meaning::Choices:
    case Meaning::Text:
      return "which the model would not see; write it into a message, or into a pair's prompt with "
             "@prompt-template";
    default:
      return "which would be left out";
  }
}

/// A field that may not be left over.
struct Objection {
  std::string name;
  Meaning meaning;
  /// What --ignore-fields needs, to pass over it and nothing else.
  std::string ignored_as;
};

void list_once(std::vector<Objection>& objections, Objection objection) {
  if (objections.size() < kMaxListedFields &&
      std::ranges::count(objections, objection.name, &Objection::name) == 0) {
    objections.push_back(std::move(objection));
  }
}

/// Names all of them, so that one more try is enough.
void refuse_any(const std::vector<Objection>& objections, RowUse use) {
  if (objections.empty()) return;
  const Meaning meaning = objections.front().meaning;
  std::vector<std::string> alike;
  std::string all;
  std::set<std::string_view> listed;
  for (const Objection& objection : objections) {
    if (objection.meaning == meaning) alike.push_back(objection.name);
    if (!listed.insert(objection.ignored_as).second) continue;
    all += fmt::format("{}{:.80}", all.empty() ? "" : ",", objection.ignored_as);
  }
  const auto cause = "it has " + list_names(alike) + ", " + spell_options(objection_to(meaning));
  if (use == RowUse::Request) throw InputError(cause);
  if (std::ranges::count(alike, "chosen") > 0) {
    fail_input("{}. To train the chosen answers alone, add @completion-column=chosen", cause);
  }
  fail_input("{}. To {}, add @ignore-fields={}", cause,
             meaning == Meaning::Preference
                 ? "train the rest of each row, even an answer that is marked bad"
                 : "go on without that",
             shell_word(all));
}

// Metadata often repeats a question or an answer, so only some telling words count in it.
void find_nested(const Json& value, const std::string& holder, const FieldAudit& audit,
                 std::vector<Objection>& found) {
  static const NameTable kWordsAlone = {};
  constexpr std::array kCounted = {Meaning::OtherMask, Meaning::Preference, Meaning::Label,
                                   Meaning::Media,     Meaning::History,    Meaning::Context};
  if (value.is_array()) {
    for (const Json& item : value) find_nested(item, holder, audit, found);
  } else if (value.is_object()) {
    for (const auto& [name, item] : value.get_ref<const Json::object_t&>()) {
      if (is_blank(item) || audit.ignores(name)) continue;
      const Meaning meaning = kWordsAlone.find(name).meaning;
      if (std::ranges::count(kCounted, meaning) > 0) list_once(found, {name, meaning, holder});
      find_nested(item, holder, audit, found);
    }
  }
}

/// The object that a table's cell spells, or else null.
Json object_in_text(const Json& value) try {
  const bool spells_one =
      value.is_string() && value.get_ref<const std::string&>().starts_with("{\"");
  return spells_one ? unwrap_json(value, "a field") : Json();
} catch (const InputError&) {
  return {};
}

/// What a message or a call is made of. To ignore a row's `input` must not empty a call.
bool is_frame(Meaning meaning) {
  return meaning == Meaning::Text || meaning == Meaning::Prompt || meaning == Meaning::Answer ||
         meaning == Meaning::Role || meaning == Meaning::Type || meaning == Meaning::Id ||
         meaning == Meaning::Name || meaning == Meaning::Arguments;
}

/// Of two fields that fit as well, one must be spelled as it was asked for.
NamedValue choose(const NamedValue& first, const NamedValue& second, std::string_view name) {
  if (first.name == name || *first.value == *second.value) return first;
  if (second.name != name) fail_input("2 fields could be `{}`; rename all but one", name);
  return second;
}

}  // namespace

bool FieldAudit::ignores(std::string_view name) const {
  return !ignored.empty() && std::ranges::count(ignored, fold_name(name)) > 0;
}

bool FieldAudit::has_room() const { return unused.size() < kMaxListedFields; }

void FieldAudit::note_unused(std::string_view name) {
  if (has_room() && std::ranges::count(unused, name) == 0) {
    unused.emplace_back(name);
  }
}

FieldSet::FieldSet(Json& object, const NameTable& names, FieldAudit& audit)
    : is_row_(&names == &row_names()), audit_(audit) {
  fields_.reserve(object.size());
  for (auto& [name, value] : object.get_ref<Json::object_t&>()) {
    if (value.is_null()) continue;
    const NameTable::Entry entry = names.find(name);
    if (ignores(name) && (is_row_ || !is_frame(entry.meaning))) {
      audit.note_unused(name);
    } else {
      fields_.push_back({name, entry, &value});
    }
  }
}

bool FieldSet::ignores(std::string_view name) const {
  return !audit_.ignored.empty() &&
         (audit_.ignores(name) || (is_row_ && audit_.ignores(fmt::format("row.{}", name))));
}

// To ignore a row's `weight` must not unmask its turns.
std::string FieldSet::name_to_ignore(std::string_view name) const {
  const NameTable::Entry in_message = message_names().find(name);
  const bool is_shared = is_row_ && !in_message.spelling.empty() && !is_frame(in_message.meaning);
  return fmt::format("{}{}", is_shared ? "row." : "", name);
}

NamedValue FieldSet::find(Meaning meaning) const {
  const auto order = [](const NamedValue& field) {
    return std::tuple(is_blank(*field.value), field.entry.rank);
  };
  NamedValue best;
  for (const NamedValue& field : fields_) {
    if (field.entry.meaning != meaning || field.entry.spelling.empty()) continue;
    if (!best || order(field) < order(best)) {
      best = field;
    } else if (order(field) == order(best)) {
      best = choose(best, field, field.entry.spelling);
    }
  }
  return best;
}

NamedValue FieldSet::find(std::string_view name) const {
  const std::string folded = fold_name(name);
  NamedValue best;
  for (const NamedValue& field : fields_) {
    if (field.name == name) return field;
  }
  for (const NamedValue& field : fields_) {
    if (fold_name(field.name) == folded) best = best ? choose(best, field, name) : field;
  }
  return best;
}

NamedValue FieldSet::take(NamedValue field) {
  if (!field) return field;
  // Some servers send one value under two names.
  std::erase_if(fields_, [&](const NamedValue& other) {
    return other.value == field.value ||
           (other.entry.meaning == field.entry.meaning && !other.entry.spelling.empty() &&
            *other.value == *field.value);
  });
  return field;
}

NamedValue FieldSet::take(Meaning meaning) { return take(find(meaning)); }

void FieldSet::dismiss_if(FunctionRef<bool(const NamedValue&)> test) {
  std::erase_if(fields_, [&](const NamedValue& field) {
    if (!test(field)) return false;
    audit_.note_unused(field.name);
    return true;
  });
}

void FieldSet::dismiss(std::initializer_list<Meaning> meanings) {
  dismiss_if(
      [&](const NamedValue& field) { return std::ranges::count(meanings, meaning_of(field)) > 0; });
}

void FieldSet::refuse(Meaning meaning) const {
  std::vector<NamedValue> found;
  for (const NamedValue& field : fields_) {
    if (meaning_of(field) == meaning && !is_blank(*field.value)) found.push_back(field);
  }
  refuse_as(meaning, found);
}

void FieldSet::refuse_as(Meaning meaning, const std::vector<NamedValue>& fields) const {
  std::vector<Objection> found;
  for (const NamedValue& field : fields) {
    list_once(found, {std::string(field.name), meaning, name_to_ignore(field.name)});
  }
  refuse_any(found, audit_.use);
}

void FieldSet::finish(Json* extras) {
  std::vector<Objection> found;
  for (const NamedValue& field : fields_) {
    const Json& value = *field.value;
    if (is_blank(value) || ignores(field.name)) continue;
    if (matters(field.entry.meaning, audit_.use)) {
      list_once(found, {std::string(field.name), meaning_of(field), name_to_ignore(field.name)});
    } else if (audit_.use == RowUse::Training && field.entry.meaning != Meaning::Native) {
      const Json spelled = object_in_text(value);
      const Json& inner = spelled.is_null() ? value : spelled;
      if (inner.is_structured()) find_nested(inner, name_to_ignore(field.name), audit_, found);
    }
  }
  refuse_any(found, audit_.use);
  for (const NamedValue& field : fields_) {
    // A second `content` or `reasoning` would clash with the one that the template is given.
    const bool is_other = field.entry.spelling.empty() || field.entry.meaning >= Meaning::Role;
    if (extras != nullptr && is_other) {
      if (extras->is_null()) *extras = Json::object();
      // An insertion would search the object.
      Json::object_t::Container& kept = extras->get_ref<Json::object_t&>();
      kept.emplace_back(std::string(field.name), std::move(*field.value));
    } else if (!is_blank(*field.value)) {
      audit_.note_unused(field.name);
    }
  }
  fields_.clear();
}

bool is_blank(const Json& value) {
  if (value.is_string()) return trim_space(value.get_ref<const std::string&>()).empty();
  return value.empty();
}

std::string list_names(const std::vector<std::string>& names) {
  constexpr std::size_t kMaxShown = 12;
  std::string list;
  for (std::size_t i = 0; i < std::min(names.size(), kMaxShown); ++i) {
    list += fmt::format("{}`{:.40}`", i == 0 ? "" : ", ", names[i]);
  }
  if (names.size() > kMaxShown) list += fmt::format(" and {} more", names.size() - kMaxShown);
  return list;
}

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_-.,").find(letter) != std::string::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  return fmt::format("'{}'", replace_all(text, "'", R"('\'')"));
}

}  // namespace graft
