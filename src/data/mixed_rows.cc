#include "data/mixed_rows.h"

#include <algorithm>
#include <utility>

#include "chat/conversation/field_names.h"
#include "platform/error.h"

namespace graft {

MixedRowReader::MixedRowReader(DataOptions options, RowUse use)
    : options_(std::move(options)), use_(use), named_(std::in_place, options_, use) {}

void MixedRowReader::prefer(const Columns& saved) {
  const Columns all = saved.under(options_);
  options_.ignore_fields = all.ignored;
  named_.emplace(options_, use_);
  const auto add = [&](const std::string& completion) {
    if (all.prompt == options_.prompt_column && all.prompt_template == options_.prompt_template &&
        completion == options_.completion_column) {
      return;
    }
    DataOptions& chosen = saved_options_.emplace_back(options_);
    chosen.prompt_column = all.prompt;
    chosen.prompt_template = all.prompt_template;
    chosen.completion_column = completion;
    saved_.emplace_back(chosen, use_);
  };
  add(all.completion);
  if (all.completion != options_.completion_column) add(options_.completion_column);
}

const RowReader* MixedRowReader::saved_reader(const std::vector<std::string>& names) const {
  if (saved_.empty()) return nullptr;
  // Beside a conversation, a field that has a saved name is most likely metadata.
  const bool is_conversation = std::ranges::any_of(names, [](const std::string& name) {
    return row_names().find(name).meaning == Meaning::Messages;
  });
  const bool names_both = !saved_options_.front().completion_column.empty() && saved_.size() > 1;
  if (is_conversation && (use_ != RowUse::Training || !names_both)) return nullptr;
  // A document is no prompt that has lost its answer.
  if (use_ == RowUse::Training && names.size() == 1 && names.front() == "text") return nullptr;
  if (saved_.front().fit(names) == RowReader::Fit::All) return &saved_.front();
  if (is_conversation ||
      (saved_.size() == 1 && !saved_options_.front().completion_column.empty())) {
    return nullptr;
  }
  // Half of a prompt's fields are refused, and not read as another prompt.
  return saved_.back().fit(names) != RowReader::Fit::None ? &saved_.back() : nullptr;
}

void MixedRowReader::allow_other_forms() {
  const bool names_answer = use_ == RowUse::Training && !options_.completion_column.empty();
  if (options_.prompt_column.empty() && options_.prompt_template.empty() && !names_answer) return;
  without_names_ = {.raw = options_.raw, .ignore_fields = options_.ignore_fields};
  unnamed_.emplace(without_names_, use_);
}

PlainRow MixedRowReader::read(Json row) {
  if (!unnamed_ && saved_.empty()) return named_->read(std::move(row));
  std::vector<std::string> names;
  for (const auto& [name, value] : row.get_ref<const Json::object_t&>()) {
    if (!value.is_null()) names.push_back(name);
  }
  if (const RowReader* saved = saved_reader(names)) {
    found_ = true;
    return saved->read(std::move(row));
  }
  if (!unnamed_) return named_->read(std::move(row));
  const RowReader::Fit fit = named_->fit(names);
  if (fit == RowReader::Fit::All) {
    found_ = true;
    return named_->read(std::move(row));
  }
  if (fit == RowReader::Fit::None) return unnamed_->read(std::move(row));
  PlainRow plain = unnamed_->read(row);
  // A text that lacks the named answer is a broken pair, and is refused as one.
  return plain.form == PlainRow::Form::Text ? named_->read(std::move(row)) : std::move(plain);
}

bool MixedRowReader::knows_columns(const std::vector<std::string>& names) const {
  const RowReader* saved = saved_reader(names);
  return (saved != nullptr && saved->knows_columns(names)) || named_->knows_columns(names) ||
         (unnamed_ && unnamed_->knows_columns(names));
}

void MixedRowReader::check_columns_were_found(const std::string& data) const {
  if (!unnamed_ || found_) return;
  fail_input(
      "{}: no row has all the columns that @prompt-column, @prompt-template and "
      "@completion-column name",
      data);
}

}  // namespace graft
