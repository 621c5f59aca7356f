#include "formats/hub_cache.h"

#include <openssl/evp.h>

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "base/hash.h"
#include "base/strings.h"
#include "platform/error.h"

namespace graft {
namespace {

std::string folder_name(const HubRepository& repository) {
  return fmt::format("{}--{}", repository.kind(), replace_all(repository.name, "/", "--"));
}

Path unfinished(const Path& blob) { return blob.string() + ".incomplete"; }

const Path& in_made_folder(const Path& path) {
  make_folder(path.parent_path());
  return path;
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
  FileLock lock(in_made_folder(path));
  if (!lock.file) fail("cannot write {}: {}", path.string(), errno_text());
  // Some cluster file systems have no locks. The download goes on, guarded by its hash.
  if (!lock.is_busy) return std::move(lock.file);
  reporter.notice(fmt::format("waiting for another download, which holds {}", path.string()));
  lock = FileLock(path, true);
  if (!lock.is_taken) fail("cannot lock {}: {}", path.string(), errno_text());
  return std::move(lock.file);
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
      file_(in_made_folder(path_), OpenFile::Mode::Append) {
  if (size() > expected_.size) file_.truncate(0);
}

void PartialBlob::write(std::uint64_t position, std::span<const std::byte> bytes) {
  if (position != size()) file_.truncate(static_cast<std::int64_t>(position));
  file_.write(bytes);
}

bool PartialBlob::finish() {
  if (hash() != expected_.etag()) {
    file_.truncate(0);
    return false;
  }
  file_.flush();
  rename_durably(path_, blob_);
  return true;
}

std::string PartialBlob::hash() const {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context(EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free);
  const auto check = [](int status) { ensure(status == 1, "OpenSSL to compute a hash"); };
  const bool by_git = expected_.sha256.empty();
  check(EVP_DigestInit(context.get(), by_git ? EVP_sha1() : EVP_sha256()));
  if (by_git) {
    const std::string prefix = fmt::format("blob {}{}", size(), '\0');
    check(EVP_DigestUpdate(context.get(), prefix.data(), prefix.size()));
  }
  std::vector<std::byte> buffer(std::size_t{1} << 20);
  for (std::int64_t done = 0, all = file_.size(); done < all; done += std::ssize(buffer)) {
    buffer.resize(std::min(std::ssize(buffer), all - done));
    file_.read_at(done, buffer);
    check(EVP_DigestUpdate(context.get(), buffer.data(), buffer.size()));
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  check(EVP_DigestFinal(context.get(), digest.data(), &length));
  return to_hex(std::span(digest).first(length));
}

}  // namespace graft
