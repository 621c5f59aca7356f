#include "data/encoding.h"

#include <iconv.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <utility>

#include "base/error.h"
#include "base/file.h"

namespace graft {
namespace {

using namespace std::string_view_literals;

constexpr char kUndecoded = '\xFF';
/// Windows-1252 leaves this byte undefined.
constexpr char kNotWestern = '\x81';

bool is_ascii(char byte) { return (byte & 0x80) == 0; }

/// The bytes of the UTF-8 character with which `text` begins, or 0 if it begins with none.
std::size_t character_bytes(std::string_view text) {
  if (is_ascii(text.front())) return 1;
  utf8proc_int32_t code = 0;
  const auto size = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                     std::ssize(text), &code);
  return size > 0 ? static_cast<std::size_t>(size) : 0;
}

bool is_mostly_utf8(std::string_view text) {
  std::int64_t balance = 0;
  while (!text.empty()) {
    const std::size_t size = character_bytes(text);
    if (size != 1) balance += size == 0 ? -1 : 1;
    text.remove_prefix(std::max<std::size_t>(size, 1));
  }
  return balance >= 0;
}

// Nearly any bytes decode as Windows-1252. Western text has no long runs beyond ASCII, as other
// alphabets have, and does not spell UTF-8's accents, its quotes or another encoding's mark.
std::string with_foreign_bytes_spoilt(std::string_view block) {
  constexpr std::size_t kLongestRun = 5;
  std::string text(block);
  std::size_t run = 0;
  for (std::size_t i = 0; i < block.size(); ++i) {
    run = is_ascii(block[i]) ? 0 : run + 1;
    if (run == 0) continue;
    const std::string_view rest = block.substr(i);
    const bool spells_utf8 = character_bytes(rest) > 1 && (rest[0] == '\xC2' || rest[0] == '\xC3' ||
                                                           rest[0] == '\xE2' || rest[0] == '\xF0');
    if (run > kLongestRun || spells_utf8 || rest.starts_with("\xFF\xFE")) text[i] = kNotWestern;
  }
  return text;
}

// Without a byte-order mark, the zero halves of ASCII characters give UTF-16 away.
const char* unmarked_utf16(std::string_view head) {
  head = head.substr(0, 512);
  std::array<std::size_t, 2> zeros{};
  for (std::size_t i = 0; i < head.size(); ++i) zeros[i % 2] += head[i] == '\0' ? 1 : 0;
  const std::size_t most = std::max(zeros[0], zeros[1]);
  if (most * 4 <= head.size() || std::min(zeros[0], zeros[1]) * 8 > most) return nullptr;
  return most == zeros[0] ? "UTF-16BE" : "UTF-16LE";
}

/// The text around the first character beyond ASCII, on one line.
std::string_view sample_of(std::string_view text) {
  constexpr std::size_t kSide = 16;
  const auto first =
      static_cast<std::size_t>(std::find_if_not(text.begin(), text.end(), is_ascii) - text.begin());
  std::size_t begin = first;
  while (begin > 0 && first - begin < kSide && text[begin - 1] >= ' ') --begin;
  std::size_t end = first;
  while (end < text.size() && end - first < kSide && text[end] != '\n' && text[end] != '\r') {
    const std::size_t size = character_bytes(text.substr(end));
    if (size == 0) break;
    end += size;
  }
  return text.substr(begin, end - begin);
}

}  // namespace

void Transcoder::CloseConverter::operator()(void* converter) const { ::iconv_close(converter); }

Transcoder::Transcoder(std::string_view head, std::string name) : name_(std::move(name)) {
  if (head.starts_with("\xFF\xFE\0\0"sv)) {
    open("UTF-32LE", 4);
  } else if (head.starts_with("\0\0\xFE\xFF"sv)) {
    open("UTF-32BE", 4);
  } else if (head.starts_with("\xFF\xFE")) {
    open("UTF-16LE", 2);
  } else if (head.starts_with("\xFE\xFF")) {
    open("UTF-16BE", 2);
  } else if (const char* encoding = unmarked_utf16(head)) {
    open(encoding, 2);
  }
  decided_ = converter_ != nullptr || head.starts_with(kByteOrderMark);
}

void Transcoder::open(const char* encoding, std::size_t unit_bytes) {
  iconv_t converter = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    fail_input("{} is in {}, which this system cannot decode; save it as UTF-8", name_, encoding);
  }
  converter_.reset(converter);
  unit_bytes_ = unit_bytes;
}

std::string Transcoder::convert(std::string_view block, bool last) {
  pending_ += block;
  std::string text(pending_.size() * 3 + 1, '\0');
  char* in = pending_.data();
  char* out = text.data();
  std::size_t in_left = pending_.size();
  std::size_t out_left = text.size();
  while (in_left > 0 && ::iconv(converter_.get(), &in, &in_left, &out, &out_left) == SIZE_MAX) {
    if (errno == EINVAL && !last) break;
    const std::size_t skipped = std::min(unit_bytes_, in_left);
    in += skipped;
    in_left -= skipped;
    *out++ = kUndecoded;
    --out_left;
  }
  pending_.erase(0, pending_.size() - in_left);
  text.resize(text.size() - out_left);
  return text;
}

std::string Transcoder::decode(std::string_view block, std::string_view ahead, Reporter& reporter) {
  bool turned_western = false;
  if (!decided_ && !std::all_of(block.begin(), block.end(), is_ascii)) {
    decided_ = true;
    turned_western = !is_mostly_utf8(std::string(block).append(ahead));
    if (turned_western) open("WINDOWS-1252", 1);
  }
  std::string text =
      converter_ && unit_bytes_ == 1 ? with_foreign_bytes_spoilt(block) : std::string(block);
  if (converter_) text = convert(text, ahead.empty());
  if (turned_western) {
    reporter.warning(fmt::format(
        "{} is not UTF-8 and is read as Windows-1252; if `{}` looks wrong, save it as UTF-8", name_,
        sample_of(text)));
  }
  if (!std::exchange(started_, true) && text.starts_with(kByteOrderMark)) {
    text.erase(0, kByteOrderMark.size());
  }
  return text;
}

void check_decoded(std::string_view text) {
  while (!text.empty()) {
    if (text.front() == '\0') fail_input("it holds a NUL byte, so the file is damaged or not text");
    const std::size_t size = character_bytes(text);
    if (size == 0) {
      fail_input("it is not valid UTF-8, nor in the encoding of the rest; save the file as UTF-8");
    }
    text.remove_prefix(size);
  }
}

}  // namespace graft
