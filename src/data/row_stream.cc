#include "data/row_stream.h"

#include <algorithm>
#include <cstdint>
#include <exception>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "base/utf8.h"
#include "data/answer_choices.h"
#include "data/encoding.h"
#include "data/mixed_rows.h"
#include "data/record_stream.h"
#include "data/row_reader.h"
#include "data/sources.h"
#include "platform/error.h"

namespace graft {
namespace {

/// Where a row begins.
struct RowPlace {
  const DataFile* file = nullptr;
  std::int64_t line = 0;

  [[noreturn]] void refuse(std::string_view cause, std::string_view advice = "") const {
    fail_input("{}, {} {}: {}{}", file->name, file->unit(), line, cause, advice);
  }
};

enum class RowFault { Undecodable, Blank, OfAllRows, Other };

std::string count_rows(std::int64_t rows) {
  return fmt::format("{} row{}", rows, rows == 1 ? "" : "s");
}

/// Counts what becomes of the data's rows, to say each thing once when all are read.
class RowTally {
 public:
  RowTally(const DataSources& sources, const DataSettings& settings, RowUse use)
      : name_(sources.name), files_(sources.files.size()), settings_(settings), use_(use) {}

  /// Counts a good row, and says whether anything of it is left.
  bool add(RowPlace place, const PlainRow& row, const EncodedRow& encoded) {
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

  /// Throws InputError for a bad row, unless such rows are to be skipped. In generation they
  /// keep their place instead.
  void add_bad(RowPlace place, std::string_view cause, RowFault fault) {
    if (fault == RowFault::OfAllRows) place.refuse(cause);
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
    const bool may_skip = good_.rows > 0 && !is_undecodable;
    place.refuse(first_cause, may_skip ? spell_options(" (@skip-bad-rows skips such rows)") : "");
  }

  /// Throws InputError if no row is left. `text_unit`, such as "line", says what a row is if all
  /// the data is plain text.
  void report(std::string_view text_unit, Reporter& reporter) const {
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

  RowCounts counts() const {
    const std::int64_t all = good_.rows + bad_.rows + blank_.rows + undecodable_.rows;
    return {all, all - kept_.rows, cut_.rows, too_long_.rows};
  }

 private:
  struct Count {
    std::int64_t rows = 0;
    RowPlace first;

    void add(RowPlace place) {
      if (rows++ == 0) first = place;
    }
  };

  /// "1 row (line 7)", "3 rows (the first on line 7)", "3 rows (the first in b.csv, line 7)".
  std::string describe(const Count& count) const {
    const bool several = files_ > 1;
    const char* first = several ? "the first in " : "the first on ";
    return fmt::format("{} ({}{}{} {})", count_rows(count.rows), count.rows == 1 ? "" : first,
                       several ? count.first.file->name + ", " : "", count.first.file->unit(),
                       count.first.line);
  }

  [[noreturn]] void refuse_empty() const {
    if (!settings_.options.skip_bad_rows) {
      if (bad_.rows > 0) bad_.first.refuse(first_cause_);
      if (undecodable_.rows > 0) undecodable_.first.refuse(undecodable_cause_);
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

  void report_kinds(std::string_view text_unit, Reporter& reporter) const {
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

  void report_lengths(Reporter& reporter) const {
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

  void report_idle_options(Reporter& reporter) const {
    if (settings_.options.raw && raw_pairs_.rows == 0) {
      reporter.warning(
          format_message("@raw has no effect on {}: it is for prompts with completions", name_));
    }
    if (templated_.rows > 0 && declined_system_.rows == templated_.rows) {
      reporter.warning(format_message(
          "@system has no effect on {}: every conversation has a system message", name_));
    }
  }

  std::string name_;
  std::size_t files_;
  const DataSettings& settings_;
  RowUse use_;
  std::map<std::string, Count> kinds_;
  std::map<std::string_view, Count> caveats_;
  FieldAudit audit_;
  Count good_, kept_, bad_, blank_, undecodable_, cut_, too_long_, untrained_, split_;
  Count templated_, declined_system_, raw_pairs_;
  std::string first_cause_;
  std::string undecodable_cause_;
  std::int64_t targets_ = 0;
  std::int64_t lost_targets_ = 0;
};

constexpr std::size_t kSliceBytesPerThread = std::size_t{256} << 10;
/// Counted on top of a row's bytes, since even the shortest becomes a whole rendered conversation.
constexpr std::size_t kRowOverheadBytes = 256;

struct RowInFlight {
  DataRecord record;
  const FileOfRecords* from = nullptr;
  PlainRow plain;
  EncodedRow encoded;
  std::optional<std::string> problem;
  RowFault fault = RowFault::Other;
};

/// Fills `rows`. A fault of the file is returned and not thrown, to come after those of these rows.
std::exception_ptr read_slice(RecordStream& reader, std::size_t budget,
                              std::vector<RowInFlight>& rows) {
  rows.clear();
  reader.release_finished_files();
  try {
    for (std::size_t bytes = 0; bytes < budget;) {
      std::optional<DataRecord> record = reader.next();
      if (!record) break;
      bytes += record->bytes + kRowOverheadBytes;
      rows.push_back({.record = std::move(*record), .from = &reader.current()});
    }
  } catch (const InputError&) {
    return std::current_exception();
  }
  return nullptr;
}

void for_good_rows(ThreadPool& pool, std::vector<RowInFlight>& rows,
                   FunctionRef<void(RowInFlight&)> step) {
  pool.run(std::ssize(rows), [&](std::int64_t index, int /*worker*/) {
    RowInFlight& row = rows[index];
    try {
      if (!row.problem) step(row);
    } catch (const UndecodableText& error) {
      row.problem = error.what();
      row.fault = RowFault::Undecodable;
      row.record.line += error.lines_before;
    } catch (const BlankRow& error) {
      row.problem = error.what();
      row.fault = RowFault::Blank;
    } catch (const MisreadData& error) {
      row.problem = error.what();
      row.fault = RowFault::OfAllRows;
    } catch (const InputError& error) {
      row.problem = error.what();
    }
  });
}

bool needs_tokenizer(const RowInFlight& row) {
  return !row.problem && row.plain.form != PlainRow::Form::Tokens;
}

}  // namespace

RowCounts stream_rows(const DataSettings& settings, RowUse use, const ChatFormatSource& chat_source,
                      Reporter& reporter, FunctionRef<void(EncodedRow&)> keep) {
  if (settings.max_length < 2) fail_input("@max-length must be at least 2");
  MixedRowReader row_reader(settings.options, use);
  row_reader.prefer(settings.saved_columns);
  const bool training = use == RowUse::Training;
  const auto is_usable = [&](const std::vector<std::string>& names) {
    return row_reader.knows_columns(names);
  };
  const DataSources sources = find_data_files(settings.options, reporter);
  if (sources.files.size() > 1) row_reader.allow_other_forms();
  RecordStream reader(sources, settings.options, is_usable, training ? "text" : "prompt",
                      training ? BlankRows::Skip : BlankRows::Keep, reporter);

  const auto encode = training ? encode_for_training : encode_for_generation;
  const std::string task = "Reading " + sources.name;
  ThreadPool pool(std::max(settings.threads, 1));
  RowTally tally(sources, settings, use);
  const ChatFormat* chat = nullptr;
  std::vector<RowInFlight> rows;
  std::int64_t rows_read = 0;
  while (true) {
    const std::exception_ptr fault = read_slice(reader, kSliceBytesPerThread * pool.size(), rows);
    for_good_rows(pool, rows, [&](RowInFlight& row) {
      row.plain = row_reader.read(row.from->parser.parse(row.record));
    });
    if (chat == nullptr && std::ranges::any_of(rows, needs_tokenizer)) chat = &chat_source();
    for_good_rows(pool, rows,
                  [&](RowInFlight& row) { row.encoded = encode(row.plain, settings, chat); });
    for (RowInFlight& row : rows) {
      row.encoded.index = rows_read++;
      const RowPlace place = {row.from->file, row.record.line};
      if (row.problem) {
        tally.add_bad(place, *row.problem, row.fault);
        if (training) continue;
        // It has been through no template.
        row.encoded.question = {.raw = true, .is_blank = row.fault == RowFault::Blank};
        utf8::append_repaired(*row.problem, row.encoded.question.error);
        keep(row.encoded);
      } else if (tally.add(place, row.plain, row.encoded)) {
        keep(row.encoded);
      }
    }
    if (fault) std::rethrow_exception(fault);
    const auto done = static_cast<double>(std::max<std::int64_t>(reader.bytes_read(), 1));
    const std::string detail = fmt::format("{} rows", rows_read);
    if (rows.empty()) {
      reporter.progress(task, done, done, detail);
      break;
    }
    if (reader.bytes_read() != reader.size()) {
      reporter.progress(task, done, static_cast<double>(reader.size()), detail);
    }
  }
  row_reader.check_columns_were_found(sources.name);
  tally.report(reader.text_unit(), reporter);
  reader.report();
  return tally.counts();
}

}  // namespace graft
