#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "server/state/publication.h"
#include "server/state/state_folder.h"

namespace graft::server {

/// One file for each published name, in a folder for each base model. A thread of its own writes
/// them, and skips to a name's newest version. Any thread may call it.
class KeptPublications {
 public:
  /// `model` and `reporter` must outlive it.
  KeptPublications(StateFolder folder, const ModelWeights& model, Reporter& reporter);

  /// Those that were there at the start, the oldest first.
  const std::vector<Path>& files() const { return files_; }

  /// Neither waits.
  void keep(Publication publication);
  void forget(const std::string& name) { keep({name}); }

  /// Waits until the disk has what was asked for the name. Gives the cause if that has failed.
  std::string await(const std::string& name);

 private:
  void find_files();
  void make_models_folder();
  void apply(const Publication& change);
  void write_until_stopped(const std::stop_token& stop);

  /// After the start, these two are the thread's.
  StateFolder state_;
  /// The model's. Empty until it exists.
  Path folder_;
  const ModelWeights& model_;
  Reporter& reporter_;
  std::vector<Path> files_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  /// The first is being written. One without an adapter removes its name's file.
  std::deque<Publication> pending_;
  std::map<std::string, std::string> failures_;
  /// It finishes the writing before it stops.
  std::jthread thread_;
};

}  // namespace graft::server
