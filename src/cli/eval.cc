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

void refuse_to_overwrite_data(const Path& logprobs, const DataOptions& data) {
  if (std::ranges::all_of(data_paths(data), is_hub_data)) return;
  Reporter silent;
  for (const DataFile& file : find_data_files(data, silent).files) {
    if (!is_same_file(logprobs, file.path)) continue;
    fail_input("--logprobs would overwrite the data in {}; name another file", file.name);
  }
}

Json figures_of(const Evaluation& result) {
  Json figures = {{"loss", result.loss},
                  {"perplexity", result.perplexity},
                  {"rows", result.rows},
                  {"target_tokens", result.target_tokens}};
  if (result.dropped_rows > 0) figures["dropped_rows"] = result.dropped_rows;
  if (result.cut_rows > 0) figures["cut_rows"] = result.cut_rows;
  if (result.exact_match) figures["exact_match"] = *result.exact_match;
  return figures;
}

std::string figures_table(const Json& figures) {
  std::string table;
  for (const auto& [name, value] : figures.items()) {
    const char* format = value.is_number_integer() ? "{:15}{:.0f}\n"
                         : name == "perplexity"    ? "{:15}{:.6g}\n"
                                                   : "{:15}{:.4f}\n";
    table += fmt::format(fmt::runtime(format), name, value.get<double>());
  }
  return table;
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
  // Written in place, so that it may be a pipe, and opened at the first row, so that bad input
  // leaves an earlier file as it was.
  std::optional<OpenFile> logprobs;
  const auto write_row = [&](std::span<const float> row) {
    try {
      if (!logprobs) logprobs.emplace(logprobs_path, OpenFile::Mode::Replace);
    } catch (const Error& error) {
      throw InputError(error.what());
    }
    logprobs->write(json_line(json_floats(row)));
  };
  if (!logprobs_path.empty()) options.on_row = write_row;
  const Json figures = figures_of(open_engine(given, console).evaluate(options));
  console.print(given.json ? json_line(figures) : figures_table(figures));
}

}  // namespace graft::cli
