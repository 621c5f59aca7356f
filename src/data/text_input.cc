#include "data/text_input.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "data/columnar_input.h"
#include "data/encoding.h"
#include "platform/error.h"
#include "platform/open_file.h"
#include "platform/process.h"

namespace graft {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kBlockBytes = std::size_t{128} << 10;
constexpr std::size_t kMinBlockBytes = 1024;

struct Signature {
  std::string_view bytes;
  std::string_view what;
  std::string_view way_out;
  std::size_t offset = 0;
};

constexpr std::string_view kExport = "export it as JSON Lines or CSV";
constexpr std::string_view kSaveAsCsv = "save the sheet as CSV UTF-8";
constexpr std::string_view kUnpack = "unpack it first, since only gzip is read directly";

constexpr std::array kSignatures = {
    Signature{"Obj\x01", "an Avro file", kExport},
    Signature{"SQLite format 3\0"sv, "an SQLite database", kExport},
    Signature{"\x93NUMPY", "a NumPy file", kExport},
    Signature{"\x89HDF", "an HDF5 file", kExport},
    Signature{"\x80\x04\x95", "a Python pickle", kExport},
    Signature{"\x80\x05\x95", "a Python pickle", kExport},
    Signature{"%PDF-", "a PDF document", "extract its text first"},
    Signature{"{\\rtf", "an RTF document", "save it as plain text"},
    Signature{"\xD0\xCF\x11\xE0", "an old Excel or Word file (xls, doc)", kSaveAsCsv},
    Signature{"PK\x03\x04", "a zip archive", kUnpack},
    Signature{"\x28\xB5\x2F\xFD", "compressed with zstd", kUnpack},
    Signature{"\xFD\x37zXZ", "compressed with xz", kUnpack},
    Signature{"1AY&SY", "compressed with bzip2", kUnpack, 4},
    Signature{"7z\xBC\xAF", "a 7z archive", kUnpack},
    Signature{"\x1F\x8B", "compressed with gzip twice", "unpack it once"},
    Signature{"ustar\0"sv, "a tar archive", kUnpack, 257},
    Signature{"ustar  \0"sv, "a tar archive", kUnpack, 257},
    Signature{"version https://git-lfs", "a Git LFS pointer", "fetch it with `git lfs pull`"},
};

void refuse_known_formats(std::string_view head, const std::string& name) {
  const auto holds = [&](std::string_view part) { return head.find(part) != std::string::npos; };
  if (head.starts_with("PK\x03\x04") && (holds("xl/work") || holds("opendocument.spreadsheet"))) {
    fail_input("{} is a spreadsheet (xlsx, ods), not text; {}", name, kSaveAsCsv);
  }
  for (const Signature& signature : kSignatures) {
    if (head.substr(std::min(signature.offset, head.size())).starts_with(signature.bytes)) {
      fail_input("{} is {}, not data as text; {}", name, signature.what, signature.way_out);
    }
  }
}

// Fixed-width exports leave NULs in text. Those spoil only their rows, which are then named.
bool is_binary(std::string_view head) {
  head = head.substr(0, 512);
  const auto is_control = [](char byte) { return byte > '\0' && byte < '\t'; };
  const std::size_t zeros = std::count(head.begin(), head.end(), '\0');
  return zeros > 0 && !head.starts_with('{') &&
         (zeros * 2 > head.size() || std::any_of(head.begin(), head.end(), is_control));
}

}  // namespace

/// The file's blocks, unpacked and decoded. zlib passes on a file that is not gzipped as it is.
class TextInput::Source {
 public:
  Source(const std::string& path, const std::string& name, const std::string& encoding,
         ColumnarInput& columns)
      : name_(name) {
    const FileDescriptor opened = path == "-" ? FileDescriptor() : open_for_reading(path);
    const int descriptor = opened ? opened.get() : kStandardInput;
    start_reading(descriptor);
    const std::string_view kind = ColumnarInput::kind_of_file(ahead_);
    if (kind.empty()) {
      refuse_known_formats(ahead_, name_);
      transcoder_.emplace(ahead_, encoding);
      return;
    }
    if (size_ == 0 || ::gzdirect(file_.get()) == 0) {
      fail_input("{} is {}, which cannot be piped or gzipped; name the file itself", name_, kind);
    }
    start_columns(columns, fmt::format("cannot read {}, {}", name_, kind), descriptor);
  }

  Source(std::string_view contents, const std::string& name, ColumnarInput& columns)
      : name_(name), size_(std::ssize(contents)), contents_(contents) {
    if (const std::string_view kind = ColumnarInput::kind_of_file(contents); !kind.empty()) {
      start_columns(columns, "cannot read " + name_, OpenFile(contents).descriptor());
      return;
    }
    transcoder_.emplace("", "");
    ahead_ = read_block();
  }

  std::optional<std::string> next() {
    if (ahead_.empty()) return std::nullopt;
    std::string block = std::exchange(ahead_, read_block());
    return transcoder_->decode(std::move(block), ahead_.empty());
  }

  const std::string& encoding() const { return transcoder_->encoding(); }
  bool is_columnar() const { return columns_ != nullptr; }
  std::int64_t size() const { return size_; }
  std::int64_t bytes_read() const {
    return file_ && size_ > 0 ? ::gzoffset(file_.get()) : unpacked_;
  }

 private:
  void start_columns(ColumnarInput& columns, std::string subject, int descriptor) {
    columns.open(std::move(subject), descriptor);
    columns_ = &columns;
    transcoder_.emplace("", "");
    size_ = unpacked_ = 0;
    ahead_ = read_block();
  }

  void start_reading(int descriptor) {
    if (const FileStatus status = status_of(descriptor); status.is_regular) size_ = status.size;
    file_.reset(::gzdopen(duplicate_descriptor(descriptor), "rb"));
    if (!file_) fail_input("cannot read {}: {}", name_, errno_text());
    // A folder may hold very many small files, which whole blocks would slow.
    if (size_ > 0) block_bytes_ = std::clamp<std::size_t>(size_ + 1, kMinBlockBytes, kBlockBytes);
    ::gzbuffer(file_.get(), block_bytes_);
    if (::gzdirect(file_.get()) == 0) block_bytes_ = kBlockBytes;
    ahead_ = read_block();
  }

  std::string read_block() {
    std::string block = columns_ != nullptr ? columns_->read() : read_file_block();
    unpacked_ += std::ssize(block);
    return block;
  }

  std::string read_file_block() {
    if (!file_) return std::string(contents_.substr(unpacked_, block_bytes_));
    if (ended_) return {};
    std::string block(block_bytes_, '\0');
    const int count = ::gzread(file_.get(), block.data(), block_bytes_);
    int status = Z_OK;
    ::gzerror(file_.get(), &status);
    if (status == Z_ERRNO) fail("cannot read {}: {}", name_, errno_text());
    if (status != Z_OK) {
      fail_input("{}: the gzip data is {}; fetch or pack the file again", name_,
                 status == Z_BUF_ERROR ? "cut off" : "damaged");
    }
    ended_ = std::cmp_less(count, block_bytes_);
    block.resize(static_cast<std::size_t>(count));
    return block;
  }

  const std::string& name_;
  ColumnarInput* columns_ = nullptr;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_{nullptr, ::gzclose};
  std::optional<Transcoder> transcoder_;
  std::string ahead_;
  std::size_t block_bytes_ = kBlockBytes;
  bool ended_ = false;
  std::int64_t size_ = 0;
  std::int64_t unpacked_ = 0;
  std::string_view contents_;
};

TextInput::TextInput(const std::string& path, std::string name, const std::string& encoding,
                     ColumnarInput& columns, const std::string* contents)
    : name_(std::move(name)),
      unit_(contents != nullptr ? "row" : "line"),
      source_(contents != nullptr ? std::make_unique<Source>(*contents, name_, columns)
                                  : std::make_unique<Source>(path, name_, encoding, columns)) {
  const std::string head = source_->next().value_or("");
  if (contents == nullptr && is_binary(head)) {
    fail_input(
        "{} is a binary file, not data as text; {}, or if it is UTF-16 or UTF-32 without a "
        "byte-order mark, name that with @encoding",
        name_, kExport);
  }
  std::size_t lone_returns = 0;
  for (std::size_t i = 0; i < head.size(); ++i) {
    if (head[i] == '\r' && head[i + 1] != '\n' && head[i + 1] != '\r') ++lone_returns;
  }
  returns_end_lines_ = std::cmp_greater(lone_returns, std::count(head.begin(), head.end(), '\n'));
  append(head);
}

TextInput::~TextInput() = default;

const std::string& TextInput::encoding() const { return source_->encoding(); }

bool TextInput::is_columnar() const { return source_->is_columnar(); }

std::int64_t TextInput::bytes_read() const { return source_->bytes_read(); }

std::int64_t TextInput::size() const { return source_->size(); }

void TextInput::append(std::string_view block) {
  while (!block.empty()) {
    const std::string_view text = block.substr(0, block.find('\r'));
    if (!text.empty()) {
      if (text.front() != '\n') buffer_.append(held_returns_, returns_end_lines_ ? '\n' : '\r');
      held_returns_ = 0;
      buffer_ += text;
    }
    if (text.size() == block.size()) return;
    held_returns_ = std::min(held_returns_ + 1, kMaxRowBytes);
    block.remove_prefix(text.size() + 1);
  }
}

bool TextInput::reach(std::size_t offset) {
  while (start_ + offset >= buffer_.size()) {
    if (buffer_.size() - start_ > kMaxRowBytes) return false;
    const std::optional<std::string> block = source_->next();
    if (!block) {
      // Nothing follows to say what the last returns are, and a document keeps its last line end.
      if (returns_end_lines_) buffer_.append(std::exchange(held_returns_, 0), '\n');
      return start_ + offset < buffer_.size();
    }
    if (start_ > buffer_.size() / 2) buffer_.erase(0, std::exchange(start_, 0));
    append(*block);
  }
  return true;
}

std::size_t TextInput::find(char byte, std::size_t offset) {
  while (reach(offset)) {
    const std::size_t found = buffer_.find(byte, start_ + offset);
    if (found != std::string::npos) return found - start_;
    offset = buffer_.size() - start_;
  }
  return offset;
}

std::string_view TextInput::view(std::size_t offset, std::size_t count) {
  if (count > 0) reach(offset + count - 1);
  return std::string_view(buffer_).substr(std::min(start_ + offset, buffer_.size()), count);
}

std::string_view TextInput::take(std::size_t count) {
  if (count > kMaxRowBytes) {
    fail_input("{}, {} {}: the row is longer than the limit of {} MiB; put each row on a line",
               name_, unit_, line_, kMaxRowBytes >> 20);
  }
  const std::string_view text = view(0, count);
  start_ += text.size();
  line_ += std::count(text.begin(), text.end(), '\n');
  return text;
}

}  // namespace graft
