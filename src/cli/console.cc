#include "cli/console.h"

#include <algorithm>
#include <cerrno>

#include "base/units.h"
#include "base/utf8.h"
#include "platform/error.h"
#include "platform/file.h"
#include "platform/process.h"

namespace graft::cli {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kClearLine = "\r\x1b[K";

// A failure is passed over: a run must not die because its log did.
void write_status(std::string_view text) { write_to(kStandardError, text); }

bool can_draw_bar() { return is_terminal(kStandardError) && environment("TERM") != "dumb"; }

/// A line that wrapped could not be erased, so the bar gets what the words leave of the width.
std::string bar_line(const std::string& head, double share, const std::string& tail) {
  const std::ptrdiff_t columns = terminal_columns() - 1;
  const auto width =
      std::min<std::ptrdiff_t>(30, columns - std::ssize(head) - std::ssize(tail) - 3);
  std::string line = head;
  if (share >= 0 && width >= 5) {
    const auto filled = static_cast<std::size_t>(share * static_cast<double>(width));
    line += fmt::format(" [{:-<{}}]", std::string(filled, '#'), width);
  }
  line += tail;
  std::ranges::replace_if(
      line, [](char byte) { return byte == '\n' || byte == '\t'; }, ' ');
  line.resize(utf8::valid_prefix(std::string_view(line).substr(0, columns)));
  return line;
}

}  // namespace

std::string harmless(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const std::size_t valid = utf8::valid_prefix(text);
    for (std::size_t at = 0; at < valid;) {
      const auto [code, size] = utf8::character_at(text, at);
      if ((code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code < 0xA0)) {
        // JSON's escape, so that JSON stays JSON.
        shown += fmt::format("\\u{:04x}", static_cast<unsigned>(code));
      } else {
        shown += text.substr(at, size);
      }
      at += size;
    }
    if (valid == text.size()) break;
    shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[valid]));
    text.remove_prefix(valid + 1);
  }
  return shown;
}

Console::Console()
    : output_is_terminal_(is_terminal(kStandardOutput)), draws_bar_(can_draw_bar()) {}

void Console::print(std::string_view text) {
  if (text.empty()) return;
  const std::scoped_lock lock(mutex_);
  clear_bar();
  if (!write_to(kStandardOutput, text)) {
    if (errno == EPIPE) throw OutputClosed("standard output was closed");
    fail("cannot write to standard output: {}", errno_text());
  }
  inside_line_ = output_is_terminal_ && !text.ends_with('\n');
}

void Console::print_text(std::string_view text) {
  if (output_is_terminal_) {
    print(harmless(text));
  } else {
    print(text);
  }
}

void Console::notice(std::string_view message) { say("", message); }
void Console::warning(std::string_view message) { say("warning: ", message); }
void Console::error(std::string_view message) { say("error: ", message); }

void Console::progress(std::string_view task, double done, double total, std::string_view detail) {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  const Task fresh{now, done, now + (draws_bar_ ? 300ms : 5s)};
  const auto entry = tasks_.try_emplace(std::string(task), fresh).first;
  Task& state = entry->second;
  const bool last = done == total || (total > 0 && done > total);
  const bool due = now >= state.next_showing;

  if (last && draws_bar_) {
    clear_bar();
  } else if ((due || (last && state.shown)) && !inside_line_) {
    const double share = total > 0 ? std::clamp(done / total, 0.0, 1.0) : -1;
    std::string head = harmless(task);
    if (share >= 0) head += fmt::format(" {:3}%", static_cast<int>(100 * share));
    std::string tail = detail.empty() ? "" : " " + harmless(detail);
    if (total > done && done > state.done_at_start) {
      const std::chrono::duration<double> spent = now - state.start;
      const double left = spent.count() * (total - done) / (done - state.done_at_start);
      tail += fmt::format("{} {} left", tail.empty() ? "" : ",", format_duration(left));
    }
    write_status(draws_bar_ ? std::string(kClearLine) + bar_line(head, share, tail)
                            : head + tail + "\n");
    bar_on_screen_ = draws_bar_;
    state.shown = true;
    state.next_showing = now + (draws_bar_ ? 100ms : 15s);
  }
  if (last) tasks_.erase(entry);
}

void Console::follow(std::string_view task, double done) {
  const std::scoped_lock lock(mutex_);
  tasks_[std::string(task)] = {Clock::now(), done, Clock::now()};
}

void Console::prompt(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  clear_bar();
  write_status(text);
}

void Console::say(std::string_view prefix, std::string_view message) {
  const std::scoped_lock lock(mutex_);
  clear_bar();
  write_status(fmt::format("{}{}{}\n", inside_line_ ? "\n" : "", prefix, harmless(message)));
  inside_line_ = false;
}

void Console::clear_bar() {
  if (bar_on_screen_) write_status(kClearLine);
  bar_on_screen_ = false;
}

}  // namespace graft::cli
