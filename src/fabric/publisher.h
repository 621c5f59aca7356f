#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <thread>

#include "fabric/source.h"

namespace graft::fabric {

/// Keeps servers at the newest version of one adapter, each on a thread of its own, so that none
/// waits for another. One thread calls it, and `reporter` hears only from that one.
class Publisher {
 public:
  /// Throws InputError for a URL that is none, or if this machine has no such provider.
  Publisher(const PublishOptions& options, Reporter& reporter);
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;
  ~Publisher();

  /// Returns at once. `pack` is called later, on another thread, and not at all if a newer version
  /// comes before any server is ready for this one.
  void publish(Index step, std::function<AdapterImage()> pack);

  /// Passes on what the threads have had to say.
  void report();

  /// Waits until each server has taken or refused the newest version, and reports on each. Whether
  /// all serve it. `gives_up`, if there is one, may end the wait after its first second.
  bool confirm(Seconds timeout, const std::function<bool()>& gives_up = {});

 private:
  struct Version;

  struct Link {
    explicit Link(Remote its_server) : server(std::move(its_server)) {}

    Remote server;
    Fallback fallback;
    /// The version that it last took or refused, and which run of the server that was.
    std::shared_ptr<Version> settled;
    std::uint64_t instance = 0;
    /// Of that version, if it was taken.
    std::string fingerprint;
    /// Why the last try failed. Empty if it did not.
    std::string failure;
    std::thread thread;
  };

  struct Remark {
    bool is_warning = false;
    std::string text;
  };

  void keep_up(Link& link);
  void update(Link& link, const std::shared_ptr<Version>& version);
  std::string send(Link& link, Version& version, const Remote::Reply& hello);
  std::string announce(const Link& link, Version& version, const Offer& offer);
  void warn(std::string text);
  void note_failure(Link& link, const std::string& cause);

  const std::string name_;
  Reporter& reporter_;
  Source source_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<Version> newest_;
  std::vector<Remark> remarks_;
  std::atomic<bool> stopping_ = false;
  std::list<Link> links_;
};

}  // namespace graft::fabric
