#include "data/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "base/utf8.h"
#include "platform/error.h"

namespace graft {
namespace {

using namespace std::string_view_literals;

constexpr char kUndecoded = '\xFF';

/// UTF-32LE's begins with UTF-16LE's, so it comes first.
constexpr auto kEncodingMarks = std::to_array<std::array<std::string_view, 2>>({
    {kByteOrderMark, "UTF-8"},
    {"\xFF\xFE\0\0"sv, "UTF-32LE"},
    {"\0\0\xFE\xFF"sv, "UTF-32BE"},
    {"\xFF\xFE", "UTF-16LE"},
    {"\xFE\xFF", "UTF-16BE"},
});

/// Converts as much as it can onto the end of `text`, and gives iconv's error number or 0. Without
/// input it flushes: Windows-1255 holds a letter back in case an accent follows.
int append_converted(iconv_t converter, char** in, std::size_t* in_left, std::string& text) {
  while (true) {
    const std::size_t used = text.size();
    std::size_t room = (in_left != nullptr ? *in_left * 2 : 0) + 64;
    text.resize(used + room);
    char* out = text.data() + used;
    const int error = ::iconv(converter, in, in_left, &out, &room) == SIZE_MAX ? errno : 0;
    text.resize(text.size() - room);
    if (error != E2BIG) return error;
  }
}

/// The size of a NUL character: 2 in UTF-16, 4 in UTF-32, and else 1.
std::size_t code_unit_bytes(iconv_t converter) {
  std::array<char, 4> zeros{};
  char* in = zeros.data();
  std::size_t in_left = zeros.size();
  std::string text;
  append_converted(converter, &in, &in_left, text);
  return text.empty() ? 1 : std::max<std::size_t>(zeros.size() / text.size(), 1);
}

}  // namespace

Transcoder::Transcoder(std::string_view head, const std::string& named)
    : encoding_(named.empty() ? "UTF-8" : named) {
  for (const auto& [mark, encoding] : kEncodingMarks) {
    if (!head.starts_with(mark)) continue;
    encoding_ = encoding;
    break;
  }
  if (encoding_ == "UTF-8") return;
  converter_ = open();
  unit_bytes_ = code_unit_bytes(open().get());
}

Transcoder::Converter Transcoder::open() const {
  iconv_t converter = ::iconv_open("UTF-8", encoding_.c_str());
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    fail_input(
        "iconv knows no encoding '{:.100}'; @encoding takes names such as cp1252, latin1, "
        "macintosh, cp932, gbk and utf-16le, and `iconv -l` lists them all",
        encoding_);
  }
  return {converter, ::iconv_close};
}

std::string Transcoder::convert(std::string_view block, bool last) {
  pending_ += block;
  std::string text;
  char* in = pending_.data();
  std::size_t in_left = pending_.size();
  while (in_left > 0) {
    const int error = append_converted(converter_.get(), &in, &in_left, text);
    if (error == 0 || (error == EINVAL && !last)) break;
    const std::size_t skipped = std::min(unit_bytes_, in_left);
    in += skipped;
    in_left -= skipped;
    text += kUndecoded;
  }
  pending_.erase(0, pending_.size() - in_left);
  if (last) append_converted(converter_.get(), nullptr, nullptr, text);
  return text;
}

std::string Transcoder::decode(std::string block, bool last) {
  if (converter_) block = convert(block, last);
  if (!std::exchange(started_, true) && block.starts_with(kByteOrderMark)) {
    block.erase(0, kByteOrderMark.size());
  }
  return block;
}

void check_decoded(std::string_view text, std::string_view encoding) {
  const std::string_view rest = text.substr(std::min(utf8::valid_prefix(text), text.find('\0')));
  if (rest.empty()) return;
  throw UndecodableText(
      rest.front() == '\0'
          ? spell_options("it holds a NUL byte, so the file is damaged or not text; for "
                          "UTF-16 without a byte-order mark, add @encoding=utf-16le or utf-16be")
          : format_message("it is not valid {}; name the file's encoding with @encoding, such as "
                           "cp1252 (Western European), cp1250 (Central European), cp932 or gbk",
                           encoding),
      std::count(text.begin(), text.end() - std::ssize(rest), '\n'));
}

}  // namespace graft
