#pragma once

#include "graft/server.h"
#include "platform/file.h"

namespace graft::server {

/// The folder in which a server finds what it kept before a restart. It is locked while it is in
/// use, so no two servers have the same one. For one thread at a time.
///
/// Without --state-dir it is named for the machine and the address. A server that takes any port
/// has no lasting address, and is known instead by its command and where that was run.
class StateFolder {
 public:
  /// `address` is the one that was bound. Throws InputError if --state-dir cannot be used.
  StateFolder(const ServerOptions& options, const Path& model, const std::string& address,
              Reporter& reporter);

  /// Empty until it exists.
  Path path() const { return lock_ ? path_ : Path(); }
  /// Creates it, for its owner alone, if it is missing. Throws Error.
  const Path& make();

 private:
  void take_over(const std::string& address, const std::string& command, bool any_port,
                 Reporter& reporter);

  Path path_;
  FileDescriptor lock_;
};

}  // namespace graft::server
