#include "data/record_stream.h"

#include <utility>

#include "base/strings.h"
#include "data/file_kind.h"
#include "platform/error.h"

namespace graft {

RecordStream::RecordStream(const DataSources& sources, const DataOptions& options,
                           HeaderTest is_usable, std::string text_field, BlankRows blank_rows,
                           Reporter& reporter)
    : sources_(sources),
      options_(options),
      is_usable_(is_usable),
      text_field_(std::move(text_field)),
      blank_rows_(blank_rows),
      reporter_(reporter) {
  for (const DataFile& file : sources.files) all_bytes_ += file.bytes;
}

void RecordStream::open(const DataFile& file) {
  if (reader_) finished_bytes_ += current().file->bytes;
  reader_.emplace(file, options_, is_usable_, text_field_, blank_rows_, columns_, reporter_);
  opened_.push_back({&file, reader_->parser()});
  units_.insert(reader_->unit());
  // To name the encoding that a byte-order mark says as well is no mistake.
  const TextInput& input = reader_->input();
  used_encoding_ |= !input.is_columnar() && (input.encoding() == options_.encoding ||
                                             lower_case(options_.encoding).starts_with("utf"));
}

std::optional<DataRecord> RecordStream::next() {
  std::optional<DataRecord> record = reader_ ? reader_->next() : std::nullopt;
  while (!record && next_file_ < sources_.files.size()) {
    const DataFile& file = sources_.files[next_file_++];
    open(file);
    record = reader_->next();
    const std::string& column = options_.prompt_column.empty() && options_.prompt_template.empty()
                                    ? options_.completion_column
                                    : options_.prompt_column;
    if (!record) {
      empty_files_.push_back(file.name);
    } else if (reader_->unit() != SplitBy::Auto && !column.empty() && sources_.files.size() == 1) {
      fail_input("{} has no header with the columns that were named, such as `{}`", file.name,
                 column);
    }
  }
  return record;
}

void RecordStream::release_finished_files() {
  while (opened_.size() > 1) opened_.pop_front();
}

std::int64_t RecordStream::bytes_read() const {
  if (!reader_) return 0;
  const TextInput& input = reader_->input();
  if (sources_.files.size() == 1) return input.bytes_read();
  return finished_bytes_ + (input.size() > 0 ? input.bytes_read() : 0);
}

std::int64_t RecordStream::size() const {
  return sources_.files.size() == 1 && reader_ ? reader_->input().size() : all_bytes_;
}

std::string RecordStream::text_unit() const {
  if (units_.contains(SplitBy::Auto)) return {};
  std::string words;
  for (const SplitBy unit : units_) {
    words.append(words.empty() ? "" : " or ").append(split_by_name(unit));
  }
  return words;
}

void RecordStream::report() const {
  const auto warn = [&](std::string_view name, std::string_view why) {
    reporter_.warning(fmt::format("{} has no effect on {}: {}", option(name), sources_.name, why));
  };
  if (!empty_files_.empty()) {
    reporter_.warning(
        fmt::format("{}: there are no rows in {}", sources_.name, list_files(empty_files_)));
  }
  if (options_.split_by != SplitBy::Auto && !units_.contains(options_.split_by)) {
    warn("split-by", "it is for plain text and Markdown");
  }
  if (!options_.encoding.empty() && !used_encoding_) {
    warn("encoding", "it is for files of text that have no byte-order mark");
  }
}

}  // namespace graft
