#include "data/row_reader.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "base/strings.h"
#include "chat/chat_messages.h"
#include "chat/conversation/message_reader.h"
#include "chat/conversation/turn_masks.h"
#include "data/answer_choices.h"
#include "data/restatements.h"
#include "data/row_errors.h"
#include "platform/error.h"

namespace graft {
namespace {

/// Where a row has several prompts or answers, these go together.
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kUsualPairs = {
    {{"prompt", "completion"}, {"instruction", "output"}, {"question", "answer"}}};

bool is_filled(const NamedValue& field) { return field && !is_blank(*field.value); }

std::string_view text_in(const NamedValue& field) {
  return field && field.value->is_string() ? trim_space(field.value->get_ref<const std::string&>())
                                           : "";
}

bool is_list(const NamedValue& field) {
  return field.value->is_array() || text_in(field).starts_with('[');
}

/// A list of passages is one after another.
std::string prose_of(const NamedValue& field) {
  const Json& value = *field.value;
  const auto is_text = [](const Json& item) { return item.is_string(); };
  if (!value.is_array() || !std::all_of(value.begin(), value.end(), is_text)) {
    return text_of(value, field.name);
  }
  std::string text;
  for (const Json& item : value) text += (text.empty() ? "" : "\n\n") + item.get<std::string>();
  return text;
}

/// Or opens a list or an object as Python prints one, which is then refused as no JSON.
bool opens_json(std::string_view text) {
  const std::size_t quote = text.find_first_not_of("[{");
  return quote > 0 && quote != std::string_view::npos &&
         (text[quote] == '"' || text[quote] == '\'');
}

/// A table has lists of messages as text. One side alone may be a transcript that is meant as text.
void unwrap_messages(const NamedValue& prompt, const NamedValue& answer) {
  const auto spells_messages = [](const NamedValue& side) {
    const std::string_view text = text_in(side);
    return text.starts_with("[{") && opens_json(text) &&
           (contains(text, "\"role\":") || contains(text, "'role':"));
  };
  if (!spells_messages(prompt) || !spells_messages(answer)) return;
  for (const NamedValue& side : {prompt, answer}) *side.value = unwrap_json(*side.value, side.name);
}

/// Some sets have a column `reasoning` that only turns it on or off.
bool is_switch(const NamedValue& field) {
  constexpr std::array kWords = {"on", "off", "true", "false", "none", "low", "medium", "high"};
  return field.value->is_boolean() || field.value->is_number() ||
         std::ranges::count(kWords, lower_case(text_in(field).substr(0, 8))) > 0;
}

/// SQuAD lists the answers that are accepted, and the first is trained.
void keep_first_answer(const NamedValue& answers) {
  Json& value = *answers.value;
  if (opens_json(text_in(answers))) value = unwrap_json(value, answers.name);
  while (value.is_structured()) {
    if (value.empty()) fail_input("its `{}` is empty, so there is nothing to train", answers.name);
    if (value.is_object() && !value.contains("text")) {
      fail_input("its `{}` has no `text`; @completion-column trains it as JSON", answers.name);
    }
    value = Json(std::move(value.is_array() ? value.front() : value["text"]));
  }
}

}  // namespace

/// One row on its way to a PlainRow.
class RowReader::Reading {
 public:
  Reading(const RowReader& reader, Json& row)
      : reader_(reader),
        options_(reader.options_),
        trains_(reader.use_ == RowUse::Training),
        row_(row),
        audit_{reader.use_, reader.ignored_},
        fields_(row, row_names(), audit_) {}

  PlainRow read() && {
    take_named_columns();
    fields_.refuse(Meaning::Media);
    if (trains_) fields_.refuse(Meaning::Preference);
    if (!names_prompt() && !answer_ && fields_.find(Meaning::Tokens)) {
      read_tokens();
    } else if (const NamedValue segments = fields_.find(Meaning::Segments);
               segments && !names_prompt() && !answer_ && !fields_.find(Meaning::Text)) {
      plain_ = {.form = PlainRow::Form::Segments,
                .segments = read_segments(fields_.take(segments), audit_),
                .kind = "`segments`"};
    } else if (const NamedValue messages = take_messages()) {
      read_messages(messages);
    } else if (take_pair()) {
      read_pair();
    } else {
      read_text();
    }
    read_row_mask();
    fields_.finish();
    plain_.unused_fields = std::move(audit_.unused);
    return std::move(plain_);
  }

 private:
  bool names_prompt() const { return !options_.prompt_column.empty() || reader_.prompt_template_; }

  /// A name with dots reaches into objects and lists. The row's own field joins `used`.
  NamedValue named(const std::string& name, const char* source, std::vector<NamedValue>& used) {
    const std::string top = fields_.find(name) ? name : name.substr(0, name.find('.'));
    NamedValue field = used.emplace_back(fields_.find(top));
    for (std::size_t dot = top.size(); field && dot < name.size();) {
      const std::size_t end = std::min(name.find('.', dot + 1), name.size());
      const std::string key = name.substr(dot + 1, end - dot - 1);
      Json& value = *field.value = unwrap_json(std::move(*field.value), top);
      std::size_t index = value.size();
      std::from_chars(key.data(), key.data() + key.size(), index);
      field = {name};
      if (value.is_array() && index < value.size()) field.value = &value[index];
      if (value.contains(key)) field.value = &value[key];
      dot = end;
    }
    if (!field || field.value->is_null()) refuse_missing_column(name, source, fields_);
    return field;
  }

  void take_named_columns() {
    std::vector<NamedValue> used;
    if (reader_.prompt_template_) {
      built_ = reader_.prompt_template_->fill([&](const std::string& name) {
        const NamedValue field = named(name, "prompt-template", used);
        if (field.entry.meaning != Meaning::Choices || !is_list(field)) return prose_of(field);
        choices_ = AnswerChoices(field);
        return choices_.listed();
      });
      prompt_ = {reader_.template_option_, {}, &built_};
      plain_.frame = reader_.prompt_template_->frame();
    } else if (names_prompt()) {
      prompt_ = named(options_.prompt_column, "prompt-column", used);
    }
    if (!options_.completion_column.empty()) {
      answer_ = trains_ ? named(options_.completion_column, "completion-column", used)
                        : used.emplace_back(fields_.find(options_.completion_column));
    }
    for (const NamedValue& field : used) fields_.take(field);
    if (answer_) {
      // The user has chosen among the answers, the labels, or the two sides of a preference.
      fields_.dismiss({Meaning::Answer, Meaning::Remark});
      const Meaning chosen = answer_.entry.meaning;
      if (chosen == Meaning::Label || chosen == Meaning::Preference) fields_.dismiss({chosen});
    }
    if (!names_prompt()) return;
    fields_.dismiss({Meaning::Prompt, Meaning::Tokens, Meaning::Padding, Meaning::Messages});
    if (answer_) fields_.dismiss({Meaning::Text});
    std::vector<NamedValue> unseen = choice_columns(fields_);
    std::erase_if(unseen, [](const NamedValue& column) { return !column; });
    fields_.refuse_as(Meaning::Choices, unseen);
  }

  /// Any value but 0 or 1 is left over, since a row's `weight` could as well be in kilograms.
  void read_row_mask() {
    const NamedValue mask = fields_.find(Meaning::OtherMask);
    const std::optional<bool> trained = mask && trains_ ? switch_in(mask) : std::nullopt;
    plain_.trained = trained.value_or(true);
    if (trained) fields_.take(mask);
  }

  void read_tokens() {
    plain_ = {.form = PlainRow::Form::Tokens,
              .sequences = read_token_row(fields_, audit_.use),
              .kind = "`input_ids`"};
    // These are what the tokens were made from.
    fields_.dismiss_if([](const NamedValue& field) {
      return field.entry.meaning >= Meaning::Messages && field.entry.meaning <= Meaning::Calls;
    });
  }

  NamedValue take_messages() {
    const NamedValue messages = fields_.find(Meaning::Messages);
    if (!messages && answer_ && !prompt_ && !fields_.find(Meaning::Prompt) &&
        answer_.value->size() > 1 && answer_.value->is_array() && holds_messages(*answer_.value)) {
      return std::exchange(answer_, {});
    }
    if (!messages || (is_blank(*messages.value) && fields_.find(Meaning::Prompt))) return {};
    return messages.entry.spelling == "messages" || is_list(messages) ? fields_.take(messages)
                                                                      : NamedValue();
  }

  /// The one field that is left to be the prompt or the answer, if there is just one.
  NamedValue take_sole_candidate(std::string_view source) {
    std::vector<NamedValue> candidates = fields_.left();
    std::erase_if(candidates, [](const NamedValue& field) {
      return field.entry.meaning > Meaning::Topic && field.entry.meaning != Meaning::Text &&
             field.entry.meaning != Meaning::Label;
    });
    if (candidates.size() > 1) {
      std::erase_if(candidates, [](const NamedValue& field) {
        const std::string name = fold_name(field.name);
        return field.entry.meaning == Meaning::Metadata && name != "source" && name != "title" &&
               name != "name";
      });
    }
    if (candidates.size() > 1) refuse_candidates(candidates, source);
    return candidates.empty() ? NamedValue() : fields_.take(candidates.front());
  }

  NamedValue find_spelled(std::string_view spelling) const {
    const auto is_it = [&](const NamedValue& field) { return field.entry.spelling == spelling; };
    return std::ranges::any_of(fields_.left(), is_it) ? fields_.find(spelling) : NamedValue();
  }

  /// Takes the first usual pair, unless the row is whole without. The later pairs of a whole row
  /// are other forms of it.
  void take_usual_pair(bool is_whole) {
    for (const auto& [prompt_name, answer_name] : kUsualPairs) {
      const NamedValue prompt = find_spelled(prompt_name);
      const NamedValue answer = prompt ? find_spelled(answer_name) : NamedValue();
      if (answer && is_whole) {
        fields_.dismiss_if([&](const NamedValue& field) {
          return field.value == prompt.value || field.value == answer.value;
        });
      } else if (answer && !answer_) {
        prompt_ = fields_.take(prompt);
        answer_ = fields_.take(answer);
        // An instruction may be the same in every row, with the question beside it.
        is_whole = prompt_name == "prompt";
      }
    }
  }

  bool take_pair() {
    const bool named_one = prompt_ || answer_;
    if (!named_one) take_usual_pair(false);
    const NamedValue answer = answer_ ? answer_ : fields_.find(Meaning::Answer);
    const bool may_be_text = !named_one && fields_.find(Meaning::Text);
    if (trains_ && !answer && !named_one && !fields_.find(Meaning::Choices)) return false;
    for (const Meaning meaning : {Meaning::Prompt, Meaning::Input, Meaning::Context}) {
      if (!prompt_ && (answer || !may_be_text || meaning == Meaning::Prompt)) {
        prompt_ = fields_.take(meaning);
      }
    }
    if (!prompt_ && named_one) prompt_ = take_sole_candidate("prompt-column");
    if (!prompt_) {
      if (named_one) refuse_half_pair(answer_.name, row_);
      return false;
    }
    if (!names_prompt()) choices_ = AnswerChoices::take_from(fields_);
    if (!answer_) answer_ = fields_.take(answer);
    if (!answer_ && !choices_.empty()) answer_ = fields_.take(find_spelled("label"));
    if (!answer_ && trains_ && named_one) answer_ = take_sole_candidate("completion-column");
    if (answer_ || !trains_) return true;
    if (reader_.prompt_template_) fail_input("the row has no answer; @completion-column names it");
    refuse_half_pair(prompt_.name, row_);
  }

  /// Joins the prompt with its context, input and choices, each after a blank line.
  void complete_prompt() {
    if (names_prompt() || holds_messages(*prompt_.value) || holds_parts(*prompt_.value)) return;
    const NamedValue context = fields_.take(Meaning::Context);
    const NamedValue input = fields_.take(Meaning::Input);
    if (!is_filled(context) && !is_filled(input) && choices_.empty()) return;
    // An instruction says what to do with its context, and a question is about it.
    const bool instructs = prompt_.entry.spelling == "instruction";
    std::string text;
    const auto add = [&](const std::string& part) { text += (text.empty() ? "" : "\n\n") + part; };
    for (const NamedValue& field :
         {instructs ? prompt_ : context, instructs ? context : prompt_, input}) {
      if (is_filled(field)) add(prose_of(field));
    }
    if (!choices_.empty()) add(choices_.listed());
    built_ = std::move(text);
    prompt_.value = &built_;
  }

  void read_pair() {
    plain_.kind =
        reader_.prompt_template_ ? reader_.template_option_ : fmt::format("`{}`", name_of(prompt_));
    if (answer_) plain_.kind += fmt::format(" + `{}`", name_of(answer_));
    if (prompt_.entry.spelling == "instruction" && answer_.entry.spelling == "output") {
      plain_.kind.insert(0, "Alpaca ");
    }
    if (!options_.raw) unwrap_prompt();
    if (!fields_.left().empty()) question_ = text_in(prompt_);
    complete_prompt();
    if (!trains_) answer_ = {};
    if (answer_.entry.spelling == "answers" && options_.completion_column.empty()) {
      keep_first_answer(answer_);
    }
    if (answer_) choices_.spell_out(answer_);
    if (is_blank(*prompt_.value)) plain_.caveats.emplace_back("a prompt is empty");
    if (options_.raw) return read_raw_pair();
    plain_.could_be_raw = prompt_.value->is_string();
    MessageReader reader(audit_);
    read_history(reader);
    // The trained model will get the frame around every question of a chat.
    if (plain_.frame) plain_.frame->put_around(reader.messages());
    reader.add_field(Speaker::User, prompt_, Turns::Context);
    set_conversation(std::move(reader));
  }

  void unwrap_prompt() {
    unwrap_messages(prompt_, answer_);
    Json& value = *prompt_.value;
    // OpenAI's preference rows have a whole request there.
    if (!value.contains("messages") || !holds_messages(value["messages"])) return;
    plain_.conversation.tools = read_tools({"tools", {}, &value["tools"]});
    prompt_.value = &value["messages"];
  }

  void read_raw_pair() {
    plain_.form = PlainRow::Form::RawPair;
    for (const NamedValue& side : {prompt_, answer_}) {
      if (!side) continue;
      if (holds_messages(*side.value) || holds_parts(*side.value)) {
        fail_input("`{}` must be text for @raw, not messages", side.name);
      }
      plain_.segments.push_back({text_of(*side.value, side.name), side.value == answer_.value});
    }
    const std::array<std::string_view, 1> said = {plain_.segments.front().text};
    dismiss_restatements(fields_, said, question_, text_in(answer_));
  }

  void read_history(MessageReader& reader) {
    const NamedValue history = fields_.take(Meaning::History);
    if (!is_filled(history)) return;
    *history.value = unwrap_json(std::move(*history.value), history.name);
    // LlamaFactory and ms-swift train the answers in a list of pairs.
    reader.add_list(history, holds_messages(*history.value) ? Turns::Context : Turns::Trained);
  }

  void read_messages(const NamedValue& messages) {
    plain_.kind = fmt::format(
        "{}`{}`", messages.entry.spelling == "conversations" ? "ShareGPT " : "", name_of(messages));
    MessageReader reader(audit_);
    read_history(reader);
    reader.add_list(messages, answer_ ? Turns::Context : Turns::Trained);
    const std::vector<ChatMessage>& said = reader.messages();
    const bool is_answered = !said.empty() && said.back().speaker == Speaker::Assistant;
    if (is_answered || !trains_) {
      take_usual_pair(true);
      fields_.dismiss({Meaning::Answer, Meaning::Remark});
    } else if (!answer_) {
      answer_ = fields_.take(Meaning::Answer);
    }
    if (!trains_) answer_ = {};
    if (answer_) plain_.kind += fmt::format(" + `{}`", name_of(answer_));
    set_conversation(std::move(reader));
    // This is how ms-swift gives plain text.
    std::vector<ChatMessage>& all = plain_.conversation.messages;
    if (all.size() == 1 && all[0].trained && all[0].calls.empty() &&
        all[0].reasoning.text.empty() && all[0].content.untrained.empty()) {
      plain_.form = PlainRow::Form::Text;
      plain_.segments.push_back({std::move(all[0].content.text)});
      plain_.kind = "a lone assistant message, as text";
    }
  }

  void set_conversation(MessageReader reader) {
    if (answer_) {
      reader.add_answer(answer_);
      const NamedValue reasoning = fields_.find(Meaning::Reasoning);
      if (is_filled(reasoning) && !is_switch(reasoning) && !reader.messages().empty() &&
          split_reasoning(reader.messages().back().content.text).reasoning.empty()) {
        reader.add_reasoning(fields_.take(reasoning));
      }
    }
    if (const NamedValue system = fields_.find(Meaning::System);
        is_filled(system) && reader.add_system(system)) {
      fields_.take(system);
    }
    Conversation& conversation = plain_.conversation;
    plain_.form = PlainRow::Form::Conversation;
    conversation.messages = std::move(reader).finish();
    while (const NamedValue tools = fields_.take(Meaning::Tools)) {
      for (Json& tool : read_tools(tools)) conversation.tools.push_back(std::move(tool));
    }
    if (const NamedValue variables = fields_.take(Meaning::Variables)) {
      conversation.variables = std::move(*variables.value);
    }
    std::vector<std::string_view> said;
    for (const ChatMessage& message : conversation.messages) {
      if (trains_) refuse_media_tags(message.content.text, audit_);
      if (fields_.left().empty()) continue;
      said.emplace_back(message.content.text);
      if (question_.empty() && message.speaker == Speaker::User) question_ = message.content.text;
    }
    if (!said.empty()) dismiss_restatements(fields_, said, question_, trains_ ? said.back() : "");
  }

  void read_text() {
    NamedValue text = fields_.take(Meaning::Text);
    // ms-swift's name, where a row has nothing else.
    if (!text && row_.size() == 1) text = fields_.take(find_spelled("response"));
    if (!text) refuse_unknown_row(fields_, row_);
    if (text.value->is_structured()) {
      fail_input("`{}` must be text, not {}", text.name, text.value->type_name());
    }
    plain_ = {.form = PlainRow::Form::Text,
              .segments = {{text_of(*text.value, text.name)}},
              .kind = fmt::format("`{}`", name_of(text))};
    if (!trains_) return;
    const std::array said = {text_in(text)};
    dismiss_restatements(fields_, said, "", "");
    refuse_text_with_answer(text.name, fields_);
  }

  static std::string_view name_of(const NamedValue& field) {
    return field.entry.spelling.empty() ? field.name : field.entry.spelling;
  }

  const RowReader& reader_;
  const DataOptions& options_;
  bool trains_;
  const Json& row_;
  FieldAudit audit_;
  FieldSet fields_;
  NamedValue prompt_;
  NamedValue answer_;
  /// A prompt that is made of several fields.
  Json built_;
  /// The prompt before its context was added, if other fields may restate it.
  std::string question_;
  AnswerChoices choices_;
  PlainRow plain_;
};

RowReader::RowReader(const DataOptions& options, RowUse use) : options_(options), use_(use) {
  const bool names_prompt = !options.prompt_column.empty();
  if (names_prompt && options.prompt_column == options.completion_column) {
    fail_input("@prompt-column and @completion-column both name `{}`", options.prompt_column);
  }
  if (!options.prompt_template.empty()) {
    if (names_prompt)
      fail_input("@prompt-column has no effect with @prompt-template; leave one out");
    prompt_template_.emplace(options.prompt_template);
    template_option_ = option("prompt-template");
  }
  for (const std::string& name : options.ignore_fields) ignored_.push_back(fold_name(name));
}

PlainRow RowReader::read(Json row) const { return Reading(*this, row).read(); }

RowReader::Fit RowReader::fit(const std::vector<std::string>& names) const {
  std::vector<std::string> wanted =
      prompt_template_ ? prompt_template_->fields() : std::vector{options_.prompt_column};
  if (use_ == RowUse::Training || wanted.front().empty()) {
    wanted.push_back(options_.completion_column);
  }
  std::erase(wanted, "");
  const auto found = std::ranges::count_if(wanted, [&](const std::string& column) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return fold_name(name) == fold_name(column) ||
             fold_name(name) == fold_name(column.substr(0, column.find('.')));
    });
  });
  if (found == 0) return Fit::None;
  return found == std::ssize(wanted) ? Fit::All : Fit::Some;
}

bool RowReader::knows_columns(const std::vector<std::string>& names) const {
  if (fit(names) == Fit::All) return true;
  const bool needs_answer = use_ == RowUse::Training;
  if (prompt_template_ || !options_.prompt_column.empty() ||
      (needs_answer && !options_.completion_column.empty())) {
    return false;
  }
  const auto has = [&](std::initializer_list<Meaning> meanings) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      const NameTable::Entry entry = row_names().find(name);
      return !entry.spelling.empty() && std::ranges::count(meanings, entry.meaning) > 0;
    });
  };
  return has({Meaning::Tokens, Meaning::Messages, Meaning::Text}) ||
         (has({Meaning::Prompt, Meaning::Input, Meaning::Context}) &&
          (!needs_answer || has({Meaning::Answer, Meaning::Choices}) ||
           std::ranges::count(names, "chosen") > 0));
}

}  // namespace graft
