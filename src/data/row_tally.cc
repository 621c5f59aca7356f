#include "data/row_tally.h"

#include <set>

#include "base/utf8.h"
#include "platform/error.h"

namespace graft {
namespace {

std::string count_rows(std::int64_t rows) {
  return fmt::format("{} row{}", rows, rows == 1 ? "" : "s");
}

}  // namespace

void RowTally::Count::add(RowPlace place) {
  if (rows++ == 0) first = place;
}

RowTally::RowTally(const DataSources& sources, const DataSettings& settings, RowUse use)
    : name_(sources.name), files_(sources.files.size()), settings_(settings), use_(use) {}

std::string RowTally::describe(const Count& count) const {
  const bool several = files_ > 1;
  const char* first = several ? "the first in " : "the first on ";
  return fmt::format("{} ({}{}{} {})", count_rows(count.rows), count.rows == 1 ? "" : first,
                     several ? count.first.file->name + ", " : "", count.first.file->unit(),
                     count.first.line);
}

bool RowTally::add(RowPlace place, const PlainRow& row, const EncodedRow& encoded) {
  good_.add(place);
  kinds_[row.kind].add(place);
  for (const std::string& field : row.unused_fields) audit_.note_unused(field);
  for (const std::string& field : encoded.unused_fields) audit_.note_unused(field);
  std::set<std::string_view> caveats(row.caveats.begin(), row.caveats.end());
  caveats.insert(encoded.caveats.begin(), encoded.caveats.end());
  for (const std::string_view caveat : caveats) caveats_[caveat].add(place);
  if (encoded.templated) templated_.add(place);
  if (encoded.declined_system) declined_system_.add(place);
  if (encoded.split) split_.add(place);
  if (row.form == PlainRow::Form::RawPair) raw_pairs_.add(place);
  targets_ += encoded.targets;
  lost_targets_ += encoded.lost_targets;
  if (use_ == RowUse::Training && encoded.sequences.empty()) {
    (encoded.lost_targets > 0 ? too_long_ : untrained_).add(place);
    return false;
  }
  if (encoded.lost_targets > 0) cut_.add(place);
  kept_.add(place);
  return true;
}

void RowTally::add_bad(RowPlace place, std::string_view cause, RowFault fault) {
  if (fault == RowFault::OfAllRows)
    fail_input("{}, {} {}: {}", place.file->name, place.file->unit(), place.line, cause);
  if (fault == RowFault::Blank) return blank_.add(place);
  const bool is_undecodable = fault == RowFault::Undecodable;
  // These are counted apart, so that another fault cannot hide that the encoding is wrong.
  Count& count = is_undecodable ? undecodable_ : bad_;
  std::string& first_cause = is_undecodable ? undecodable_cause_ : first_cause_;
  // A cause may quote the row up to the middle of a character.
  if (count.rows == 0) utf8::append_repaired(cause, first_cause);
  count.add(place);
  if (settings_.options.skip_bad_rows || use_ == RowUse::Generation) return;
  // When the very first row is bad, so most likely are the others.
  fail_input(
      "{}, {} {}: {}{}", place.file->name, place.file->unit(), place.line, first_cause,
      good_.rows > 0 && !is_undecodable ? spell_options(" (@skip-bad-rows skips such rows)") : "");
}

RowCounts RowTally::counts() const {
  const std::int64_t all = good_.rows + bad_.rows + blank_.rows + undecodable_.rows;
  return {all, all - kept_.rows, cut_.rows, too_long_.rows};
}

void RowTally::refuse_empty() const {
  if (!settings_.options.skip_bad_rows && bad_.rows + undecodable_.rows > 0) {
    const RowPlace place = (bad_.rows > 0 ? bad_ : undecodable_).first;
    fail_input("{}, {} {}: {}", place.file->name, place.file->unit(), place.line,
               bad_.rows > 0 ? first_cause_ : undecodable_cause_);
  }
  if (too_long_.rows > 0) {
    fail_input("{}: no row is left, since {} cannot be trained within @max-length={}; raise it",
               name_, describe(too_long_), settings_.max_length);
  }
  if (undecodable_.rows > 0) {
    fail_input("{}: no row is left after skipping {}: {}", name_, describe(undecodable_),
               undecodable_cause_);
  }
  if (bad_.rows > 0) {
    fail_input("{}: no row is left after skipping {}: {}", name_, describe(bad_), first_cause_);
  }
  if (untrained_.rows > 0) fail_input("{}: no row has a token to train", name_);
  if (blank_.rows > 0) fail_input("{}: every row's prompt is empty", name_);
  fail_input("{} is empty: it has no rows", name_);
}

void RowTally::report_kinds(std::string_view text_unit, Reporter& reporter) const {
  if (kinds_.size() > 1) {
    std::string list;
    for (const auto& [kind, count] : kinds_) {
      list += fmt::format("{}{} of {}", list.empty() ? "" : ", ", describe(count), kind);
    }
    reporter.warning(fmt::format("{} mixes kinds of row: {}", name_, list));
  }
  std::string message = fmt::format("{}: {}", name_, count_rows(good_.rows));
  if (!text_unit.empty()) {
    message += format_message(" of plain text, one for each {} (@split-by)", text_unit);
  } else if (kinds_.size() == 1) {
    message += " of " + kinds_.begin()->first;
  }
  if (files_ > 1) message += fmt::format(", from {} files", files_);
  if (!audit_.unused.empty()) message += "; unused fields: " + list_names(audit_.unused);
  reporter.notice(message);
}

void RowTally::report_lengths(Reporter& reporter) const {
  if (split_.rows > 0) {
    reporter.notice(format_message("{}: split {} into pieces of at most {} tokens (@max-length)",
                                   name_, describe(split_), settings_.max_length));
  }
  if (lost_targets_ == 0) return;
  std::string what = cut_.rows > 0 ? "cut " + describe(cut_) : "";
  if (too_long_.rows > 0) {
    what += fmt::format("{}dropped {}", what.empty() ? "" : " and ", describe(too_long_));
  }
  const std::int64_t all = targets_ + lost_targets_;
  reporter.warning(format_message(
      "{}: @max-length={} {}, so {:.1f}% of the trained tokens are lost ({} of {})", name_,
      settings_.max_length, what,
      100.0 * static_cast<double>(lost_targets_) / static_cast<double>(all), lost_targets_, all));
}

void RowTally::report_idle_options(Reporter& reporter) const {
  if (settings_.options.raw && raw_pairs_.rows == 0) {
    reporter.warning(
        format_message("@raw has no effect on {}: it is for prompts with completions", name_));
  }
  if (templated_.rows > 0 && declined_system_.rows == templated_.rows) {
    reporter.warning(format_message(
        "@system has no effect on {}: every conversation has a system message", name_));
  }
}

void RowTally::report(std::string_view text_unit, Reporter& reporter) const {
  if (kept_.rows == 0) refuse_empty();
  report_kinds(text_unit, reporter);
  const auto report_unread = [&](const Count& count, std::string_view cause) {
    if (count.rows == 0) return;
    reporter.warning(fmt::format("{}: {} {}: {}", name_,
                                 use_ == RowUse::Training ? "skipped" : "no answer for",
                                 describe(count), cause));
  };
  report_unread(bad_, first_cause_);
  report_unread(undecodable_, undecodable_cause_);
  report_unread(blank_, "the prompt is empty");
  if (untrained_.rows > 0) {
    reporter.warning(
        fmt::format("{}: dropped {} with no token to train", name_, describe(untrained_)));
  }
  report_lengths(reporter);
  for (const auto& [caveat, count] : caveats_) {
    reporter.warning(fmt::format("{}: in {}, {}", name_, describe(count), caveat));
  }
  report_idle_options(reporter);
}

}  // namespace graft
