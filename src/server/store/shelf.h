#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "base/function_ref.h"
#include "fabric/image.h"
#include "fabric/store_client.h"
#include "server/adapters/adapter_folder.h"

namespace graft::server {

/// A folder's adapters, as many of them in memory as a budget allows. It looks at the files
/// whenever it is asked, and so needs no notice of changes. Any thread may call it.
class Shelf {
 public:
  struct Item {
    std::shared_ptr<const fabric::SharedImage> image;
    std::string revision;
  };

  /// Throws InputError if `root` is no folder of adapters. It must outlive its images.
  Shelf(const Path& root, Index budget, Reporter& reporter);

  /// Reads adapters until the next would not fit, and reports on it.
  void fill();

  fabric::Revisions revisions(const std::optional<std::vector<std::string>>& names) const;

  /// Whether to go on waiting for a read to end, and so make room.
  using Patience = FunctionRef<bool()>;

  /// Nothing if there is no such adapter. While its files cannot be read, it is what they last
  /// held, if that is still in memory. Throws InputError, or HttpError 503 if there is no room yet.
  std::optional<Item> take(const std::string& name, Patience waits);

 private:
  struct Entry {
    Item item;
    /// Why newer files could not be read, as it was last logged.
    std::string refusal;
    std::uint64_t last_use = 0;
  };

  std::optional<Path> folder_of(const std::string& name) const;
  std::optional<Item> find(const std::string& name, const std::string& revision);
  Item read(const std::string& name, const Path& folder, Patience waits);
  std::shared_ptr<const fabric::SharedImage> count_in(fabric::AdapterImage image);
  bool evict_for(Index bytes);
  void make_room(const std::string& name, Index bytes, Patience waits);

  const AdapterFolder folder_;
  const Index budget_;
  Reporter& reporter_;
  /// With the images that have left the shelf, but are still being read.
  std::atomic<Index> held_ = 0;
  /// Taken before `mutex_`, for as long as files are read.
  std::mutex reading_;
  /// Under `reading_`: the revisions that could not be packed, whose warnings have been given.
  fabric::Revisions last_tried_;
  std::mutex mutex_;
  std::map<std::string, Entry> entries_;
  std::uint64_t clock_ = 0;
};

}  // namespace graft::server
