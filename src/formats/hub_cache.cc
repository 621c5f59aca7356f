#include "formats/hub_cache.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <memory>
#include <utility>
#include <vector>

#include "base/strings.h"
#include "platform/error.h"

namespace graft {
namespace {

std::string folder_name(const HubRepository& repository) {
  return fmt::format("{}--{}", repository.kind(), replace_all(repository.name, "/", "--"));
}

Path unfinished(const Path& blob) { return blob.string() + ".incomplete"; }

FileDescriptor open_or_create(const Path& path, int flags) {
  make_folder(path.parent_path());
  FileDescriptor file(::open(path.c_str(), flags | O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file) fail("cannot write {}: {}", path.string(), errno_text());
  return file;
}

}  // namespace

HubCache::HubCache(const Path& root, const HubRepository& repository)
    : folder_(root / folder_name(repository)),
      locks_(root / ".locks" / folder_.filename()),
      branch_(folder_ / "refs" / repository.branch()) {}

std::optional<std::string> HubCache::branch_commit() const {
  constexpr std::size_t kMaxBytes = 1024;
  try {
    std::string commit = read_file(branch_, kMaxBytes);
    return is_commit(commit) ? std::optional(std::move(commit)) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

void HubCache::set_branch_commit(const std::string& commit) const {
  if (branch_commit() == commit) return;
  make_folder(branch_.parent_path());
  write_file_atomically(branch_, commit);
}

std::uint64_t HubCache::bytes_to_download(const HubFile& file) const {
  if (holds(blob(file), file)) return 0;
  std::error_code error;
  const std::uint64_t begun = file_size(unfinished(blob(file)), error);
  return error || begun > file.size ? file.size : file.size - begun;
}

FileDescriptor HubCache::lock(const HubFile& file, Reporter& reporter) const {
  const Path path = locks_ / (file.etag() + ".lock");
  FileDescriptor lock = open_or_create(path, 0);
  // Some cluster file systems have no locks. The download goes on, guarded by its hash.
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return lock;
  reporter.notice(fmt::format("waiting for another download, which holds {}", path.string()));
  while (::flock(lock.get(), LOCK_EX) != 0) {
    if (errno != EINTR) fail("cannot lock {}: {}", path.string(), errno_text());
  }
  return lock;
}

void HubCache::link(const HubFile& file, const Path& name) const {
  make_folder(name.parent_path());
  std::error_code error;
  remove(name, error);
  create_symlink(blob(file).lexically_relative(name.parent_path()), name, error);
  // Where there are no symbolic links, huggingface_hub too keeps the file itself in the snapshot.
  if (error) rename_durably(blob(file), name);
}

bool holds(const Path& path, const HubFile& file) {
  std::error_code error;
  return file_size(path, error) == file.size && !error;
}

PartialBlob::PartialBlob(Path blob, HubFile file)
    : blob_(std::move(blob)),
      path_(unfinished(blob_)),
      expected_(std::move(file)),
      file_(open_or_create(path_, O_APPEND)),
      size_(::lseek(file_.get(), 0, SEEK_END)) {
  if (size_ > expected_.size) truncate(0);
}

void PartialBlob::write(std::uint64_t position, std::span<const std::byte> bytes) {
  if (position != size_) truncate(position);
  write_all(file_, bytes, path_);
  size_ += bytes.size();
}

bool PartialBlob::finish() {
  if (hash() != expected_.etag()) {
    truncate(0);
    return false;
  }
  if (::fsync(file_.get()) != 0) fail("cannot write {}: {}", path_.string(), errno_text());
  rename_durably(path_, blob_);
  return true;
}

void PartialBlob::truncate(std::uint64_t size) {
  if (::ftruncate(file_.get(), static_cast<off_t>(size)) != 0) {
    fail("cannot write {}: {}", path_.string(), errno_text());
  }
  size_ = size;
}

std::string PartialBlob::hash() const {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  const auto check = [](int status) { ensure(status == 1, "OpenSSL to compute a hash"); };
  const bool by_git = expected_.sha256.empty();
  check(EVP_DigestInit(context.get(), by_git ? EVP_sha1() : EVP_sha256()));
  if (by_git) {
    const std::string prefix = fmt::format("blob {}{}", size_, '\0');
    check(EVP_DigestUpdate(context.get(), prefix.data(), prefix.size()));
  }
  std::vector<std::byte> buffer(std::size_t{1} << 20);
  for (off_t position = 0;;) {
    const ssize_t count = ::pread(file_.get(), buffer.data(), buffer.size(), position);
    if (count < 0) fail("cannot read {}: {}", path_.string(), errno_text());
    if (count == 0) break;
    check(EVP_DigestUpdate(context.get(), buffer.data(), count));
    position += count;
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  check(EVP_DigestFinal(context.get(), digest.data(), &length));
  std::string text;
  for (const unsigned char byte : std::span(digest).first(length)) {
    text += fmt::format("{:02x}", byte);
  }
  return text;
}

}  // namespace graft
