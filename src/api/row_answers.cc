#include "api/row_answers.h"

#include <fmt/format.h>

#include <algorithm>

#include "platform/error.h"

namespace graft {
namespace {

std::string name_rows(std::span<const std::int64_t> rows) {
  constexpr std::size_t kMaxNamed = 10;
  const std::size_t named = std::min(rows.size(), kMaxNamed);
  return fmt::format("row{} {}{}", rows.size() == 1 ? "" : "s", fmt::join(rows.first(named), ", "),
                     named < rows.size() ? fmt::format(" and {} more", rows.size() - named) : "");
}

}  // namespace

void report_unfinished_rows(std::span<const Prompt> prompts, std::span<const Completion> answers,
                            Reporter& reporter) {
  std::vector<std::int64_t> too_long;
  std::vector<std::int64_t> cut;
  std::string_view first_cause;
  for (std::size_t index = 0; index < answers.size(); ++index) {
    const Completion& answer = answers[index];
    if (answer.finish_reason() == "length") cut.push_back(answer.row);
    // The reader has spoken of its own errors, with their lines.
    if (answer.error.empty() || !prompts[index].error.empty()) continue;
    if (too_long.empty()) first_cause = answer.error;
    too_long.push_back(answer.row);
  }
  if (!too_long.empty()) {
    reporter.warning(fmt::format("no answer for {}: {}", name_rows(too_long), first_cause));
  }
  if (!cut.empty()) {
    reporter.notice(
        format_message("{} of {} answers ended at a length limit ({}); see @max-tokens.",
                       cut.size(), answers.size(), name_rows(cut)));
  }
}

}  // namespace graft
