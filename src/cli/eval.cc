#include <algorithm>

#include "base/paths.h"
#include "cli/command.h"
#include "cli/json_text.h"
#include "data/sources.h"
#include "platform/error.h"
#include "platform/file.h"
#include "platform/open_file.h"

namespace graft::cli {
namespace {

/// Written in place, so that it may be a pipe, and opened at the first row, so that bad input
/// leaves an earlier file as it was.
class LogprobsFile {
 public:
  explicit LogprobsFile(Path path) : path_(std::move(path)) {}

  void write(std::span<const float> row) {
    try {
      if (!file_) file_.emplace(path_, OpenFile::Mode::Replace);
    } catch (const Error& error) {
      throw InputError(error.what());
    }
    file_->write(json_array(row) + "\n");
  }

 private:
  Path path_;
  std::optional<OpenFile> file_;
};

void refuse_to_overwrite_data(const Path& logprobs, const DataOptions& data) {
  if (std::ranges::all_of(data_paths(data), is_hub_data)) return;
  Reporter silent;
  for (const DataFile& file : find_data_files(data, silent).files) {
    if (!is_same_file(logprobs, file.path)) continue;
    fail_input("--logprobs would overwrite the data in {}; name another file", file.name);
  }
}

/// Each line or field, by `format`, of a count that is not 0.
std::string rows_left_out(const Evaluation& result, std::string_view format) {
  const auto show = [&](const char* name, std::int64_t rows) {
    return rows > 0 ? fmt::format(fmt::runtime(format), name, rows) : "";
  };
  return show("dropped_rows", result.dropped_rows) + show("cut_rows", result.cut_rows);
}

std::string as_json(const Evaluation& result) {
  return fmt::format(
      "{{\"loss\": {}, \"perplexity\": {}, \"rows\": {}, \"target_tokens\": {}{}{}}}\n",
      json_number(result.loss), json_number(result.perplexity), result.rows, result.target_tokens,
      rows_left_out(result, ", \"{}\": {}"),
      result.exact_match ? ", \"exact_match\": " + json_number(*result.exact_match) : "");
}

std::string as_table(const Evaluation& result) {
  return fmt::format(
      "loss           {:.4f}\nperplexity     {:.6g}\nrows           {}\ntarget_tokens  {}\n{}{}",
      result.loss, result.perplexity, result.rows, result.target_tokens,
      rows_left_out(result, "{:15}{}\n"),
      result.exact_match ? fmt::format("exact_match    {:.4f}\n", *result.exact_match) : "");
}

}  // namespace

void run_eval(Flags& flags, Console& console) {
  config::EvalCommand given;
  flags.parse(given);
  EvalOptions& options = given.options;
  const Path& logprobs_path = given.logprobs;

  if (logprobs_path == "-") {
    fail_input("--logprobs needs a file, since the scores go to standard output");
  }
  if (is_file(logprobs_path)) refuse_to_overwrite_data(logprobs_path, options.data);
  LogprobsFile logprobs(logprobs_path);
  if (!logprobs_path.empty()) {
    options.on_row = [&](std::span<const float> row) { logprobs.write(row); };
  }
  const Evaluation result = open_engine(given, console).evaluate(options);
  console.print(given.json ? as_json(result) : as_table(result));
}

}  // namespace graft::cli
