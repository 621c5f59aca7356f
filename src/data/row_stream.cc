#include "data/row_stream.h"

#include <algorithm>
#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "base/utf8.h"
#include "data/answer_choices.h"
#include "data/encoding.h"
#include "data/mixed_rows.h"
#include "data/record_stream.h"
#include "data/row_tally.h"
#include "platform/error.h"

namespace graft {
namespace {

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

RowCounts stream_rows(const DataSettings& settings, RowUse use, const ChatFormatSource& chat_source,
                      Reporter& reporter, RowSink keep) {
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

}  // namespace

RowCounts stream_training_rows(const DataSettings& settings, const ChatFormatSource& chat,
                               Reporter& reporter, RowSink keep) {
  return stream_rows(settings, RowUse::Training, chat, reporter, keep);
}

void stream_generation_rows(const DataSettings& settings, const ChatFormatSource& chat,
                            Reporter& reporter, RowSink keep) {
  stream_rows(settings, RowUse::Generation, chat, reporter, keep);
}

}  // namespace graft
