#include "server/store/shelf.h"

#include <thread>

#include "base/units.h"
#include "chat/usage/token_claims.h"
#include "chat/usage/usage_record.h"
#include "platform/error.h"
#include "platform/open_file.h"
#include "server/http/connection.h"
#include "tokenizer/tokenizer_files.h"

namespace graft::server {
namespace {

// A trainer writes the weights and the config one after the other.
constexpr std::chrono::milliseconds kQuietTime{250};
constexpr int kTries = 4;
constexpr std::chrono::milliseconds kRoomInterval{2};

struct Stamp {
  std::string revision;
  std::chrono::system_clock::time_point changed;
};

// Of the files that an image is made from. The time of the last change of status cannot be set
// back, as `cp -p` and rsync set back the other.
Stamp stamp_of(const Path& folder) {
  std::vector<Path> files = additional_template_files(folder);
  for (const char* name : {kAdapterConfigFile, kAdapterWeightsFile, kTemplateFile, kConfigFile,
                           kTemplateJsonFile, kUsageFile, "run.json"}) {
    files.push_back(folder / name);
  }
  Sha256 hasher;
  std::chrono::nanoseconds newest{};
  for (const Path& file : files) {
    const FileStatus status = status_of(file);
    newest = std::max(newest, std::chrono::nanoseconds(status.changed_nanoseconds));
    hasher.add_value(std::array{status.inode, status.size, status.changed_nanoseconds});
  }
  return {to_hex(hasher.finish()).substr(0, 16), std::chrono::system_clock::time_point(newest)};
}

fabric::AdapterImage pack_folder(const Path& folder, Reporter& reporter) {
  const PeftFolder peft = PeftFolder::open(folder, reporter);
  peft.refuse_unread();
  std::vector<OutputTensor> tensors;
  for (const auto& [key, module] : peft.modules) {
    for (const NamedTensor* named : module.tensors()) {
      tensors.push_back({named->name, LazyTensor::of(named->tensor), named->tensor.type});
    }
  }
  const std::optional<UsageRecord> record = UsageRecord::read(folder);
  return fabric::AdapterImage::pack(
      {read_file(folder / kAdapterConfigFile, Config::kMaxBytes), load_templates(folder),
       record ? record->text() : "", token_claims(folder)},
      tensors, peft.source);
}

Index file_bytes(const Path& folder) {
  std::error_code absent;
  const std::uintmax_t bytes = file_size(folder / kAdapterWeightsFile, absent);
  return absent ? 0 : static_cast<Index>(bytes);
}

}  // namespace

Shelf::Shelf(const Path& root, Index budget, Reporter& reporter)
    : folder_(root, AdapterFolder::Use::Store), budget_(budget), reporter_(reporter) {}

void Shelf::fill() {
  Index offered = 0;
  for (const std::string& name : folder_.names()) {
    const std::optional<Path> folder = folder_of(name);
    if (!folder) {
      reporter_.warning(fmt::format(
          "{}.gguf is not offered; `graft export MODEL --adapter FILE --format peft` makes a "
          "folder of it",
          name));
      continue;
    }
    ++offered;
    const Index bytes = file_bytes(*folder);
    if (bytes <= budget_ && held_ + bytes > budget_) continue;
    try {
      take(name, [] { return false; });
    } catch (const Error& error) {
      reporter_.warning(error.what());
    }
  }
  reporter_.notice(fmt::format("offering {} adapter{}, with {} in memory: {} of {}", offered,
                               offered == 1 ? "" : "s", entries_.size(), format_bytes(held_),
                               format_bytes(budget_)));
}

std::optional<Path> Shelf::folder_of(const std::string& name) const {
  std::optional<Path> path = folder_.find(name);
  return path && is_adapter_folder(*path) ? path : std::nullopt;
}

fabric::Revisions Shelf::revisions(const std::optional<std::vector<std::string>>& names) const {
  fabric::Revisions revisions;
  for (const std::string& name : names ? *names : folder_.names()) {
    if (const auto folder = folder_of(name)) revisions[name] = stamp_of(*folder).revision;
  }
  return revisions;
}

std::optional<Shelf::Item> Shelf::find(const std::string& name, const std::string& revision) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second.item.revision != revision) return std::nullopt;
  found->second.last_use = ++clock_;
  return found->second.item;
}

// Refused files are tried again each time, since the cause may lie in no file that has a stamp.
std::optional<Shelf::Item> Shelf::take(const std::string& name, Patience waits) {
  const std::optional<Path> folder = folder_of(name);
  if (!folder) {
    const std::scoped_lock lock(mutex_);
    entries_.erase(name);
    return std::nullopt;
  }
  if (std::optional<Item> item = find(name, stamp_of(*folder).revision)) return item;
  const std::scoped_lock turn(reading_);
  if (std::optional<Item> item = find(name, stamp_of(*folder).revision)) return item;
  try {
    Item item = read(name, folder_.resolve(*folder), waits);
    const std::scoped_lock lock(mutex_);
    entries_[name] = {item, {}, ++clock_};
    return item;
  } catch (const InputError& error) {
    const std::scoped_lock lock(mutex_);
    const auto earlier = entries_.find(name);
    if (earlier == entries_.end()) throw;
    Entry& entry = earlier->second;
    if (std::exchange(entry.refusal, error.what()) != error.what()) {
      reporter_.warning(fmt::format("{}. The version before is offered meanwhile", error.what()));
    }
    entry.last_use = ++clock_;
    return entry.item;
  }
}

Shelf::Item Shelf::read(const std::string& name, const Path& folder, Patience waits) {
  for (int tries = 0; tries < kTries; ++tries) {
    const Stamp stamp = stamp_of(folder);
    const auto age = std::chrono::system_clock::now() - stamp.changed;
    std::this_thread::sleep_for(kQuietTime - std::max(age, decltype(age)::zero()));
    if (stamp_of(folder).revision != stamp.revision) continue;
    if (const Index bytes = file_bytes(folder); bytes > budget_) {
      fail_input("the adapter '{}' takes {}, which is more than the store's @memory-limit", name,
                 format_bytes_rounded_up(bytes));
    }
    Reporter silent;
    const bool is_again = std::exchange(last_tried_[name], stamp.revision) == stamp.revision;
    fabric::AdapterImage image = pack_folder(folder, is_again ? silent : reporter_);
    last_tried_.erase(name);
    if (stamp_of(folder).revision != stamp.revision) continue;
    make_room(name, image.manifest.bytes, waits);
    return {count_in(std::move(image)), stamp.revision};
  }
  fail_input("the files of the adapter '{}' keep changing; ask again once they are written", name);
}

std::shared_ptr<const fabric::SharedImage> Shelf::count_in(fabric::AdapterImage image) {
  const auto* shared = new fabric::SharedImage(std::move(image));
  held_ += shared->bytes();
  return {shared, [this](const fabric::SharedImage* old) {
            held_ -= old->bytes();
            delete old;
          }};
}

// An image that is being read would free nothing by leaving.
bool Shelf::evict_for(Index bytes) {
  const std::scoped_lock lock(mutex_);
  const auto is_read = [](const auto& entry) { return entry.second.item.image.use_count() > 1; };
  const auto order = [&](const auto& entry) {
    return std::pair(is_read(entry), entry.second.last_use);
  };
  while (held_ + bytes > budget_) {
    const auto oldest = std::ranges::min_element(entries_, {}, order);
    if (oldest == entries_.end() || is_read(*oldest)) return false;
    entries_.erase(oldest);
  }
  return true;
}

void Shelf::make_room(const std::string& name, Index bytes, Patience waits) {
  {
    const std::scoped_lock lock(mutex_);
    entries_.erase(name);
  }
  while (!evict_for(bytes)) {
    if (!waits()) {
      throw HttpError(503, spell_options("the store's memory is full of adapters that are being "
                                         "read; try again, or raise its @memory-limit"));
    }
    std::this_thread::sleep_for(kRoomInterval);
  }
}

}  // namespace graft::server
