#include "data/columnar_input.h"

#include "platform/error.h"
#include "platform/process.h"

namespace graft {
namespace {

constexpr const char* kColumnarScript =
#include "columnar_rows.py.inc"
    ;

}  // namespace

std::string_view ColumnarInput::kind_of_file(std::string_view head) {
  using namespace std::string_view_literals;
  // A text may begin with these letters too.
  const bool is_binary = head.starts_with("PAR1\x15") || head.find('\0') != std::string_view::npos;
  if (head.starts_with("PAR1") && is_binary) return "a Parquet file";
  if (head.starts_with("ARROW1\0"sv) || head.starts_with("\xFF\xFF\xFF\xFF"))
    return "an Arrow file";
  return {};
}

void ColumnarInput::open(std::string subject, int file) {
  ensure(!in_file_, "the last file to have been read to its end");
  subject_ = std::move(subject);
  const std::string python = environment("GRAFT_PYTHON", "python3");
  try {
    if (!process_) process_.emplace(std::vector{python.c_str(), "-c", kColumnarScript});
  } catch (const InputError& error) {
    fail_input("{}: that needs Python with pyarrow, and {} does not start ({}); set GRAFT_PYTHON",
               subject_, python, error.what());
  }
  // The file goes over open, since standard input has no name.
  process_->send_file(file);
  in_file_ = true;
}

std::string ColumnarInput::read() {
  if (!in_file_) return {};
  std::string rows = process_->read();
  if (rows.empty()) {
    const std::string cause = process_->last_message();
    fail_input("{}: {}", subject_, cause.empty() ? "pyarrow ended early" : cause);
  }
  // A NUL ends each file's rows, and nothing follows it until the next request.
  in_file_ = rows.back() != '\0';
  if (!in_file_) rows.pop_back();
  return rows;
}

}  // namespace graft
