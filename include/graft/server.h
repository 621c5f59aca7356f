#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graft/lora.h"
#include "graft/model.h"
#include "graft/options.h"

namespace graft {

struct NamedAdapter {
  std::string name;
  std::filesystem::path path;
};

struct ServerOptions {
  RuntimeOptions runtime;
  ChatOptions chat;
  /// The base model's name in requests. By default, the name that it was opened by.
  std::string model_name;

  /// These are loaded at the start, and never give up their slots.
  std::vector<NamedAdapter> adapters;
  /// Each adapter in it is served under its own name. No other path can be loaded later.
  std::filesystem::path adapter_dir;
  /// How many of those, the peers' and the published ones may be in slots at once.
  std::int64_t max_loras = 8;
  LoraSlotOptions slots;
  /// Where published adapters are kept for the next start. By default, a folder of this server's
  /// own under $XDG_STATE_HOME/graft.
  std::filesystem::path state_dir;

  /// The most tokens of a prompt and its answer. By default the model's limit, or what fits.
  std::optional<std::int64_t> max_model_len;
  /// How many sequences run at once, and how many more may wait.
  std::int64_t max_num_seqs = 64;
  std::int64_t max_queue = 512;
  /// In bytes, with the weights. By default, the memory that is free.
  std::optional<std::int64_t> memory_limit;

  std::string host = "127.0.0.1";
  /// 0 for any free one.
  int port = 8000;
  /// The seconds that a client may take to send a request, or to make room for more of an answer.
  double client_timeout = 30;
  std::string api_key;
  /// For loading, unloading and publishing adapters. By default `api_key`.
  std::string admin_key;
  /// Allows a host beyond loopback without a key.
  bool no_auth = false;
  /// The names, beside IP addresses and localhost, by which it may be called without a key.
  std::vector<std::string> allowed_hosts;

  /// Stores, as "HOST:PORT", that are asked in this order for a name that is not known here. They
  /// are shown the admin key.
  std::vector<std::string> peers;
  /// The seconds that a store or a trainer may be silent while its adapter is read.
  double peer_timeout = 5;
  Fabric fabric = Fabric::Auto;
};

/// An OpenAI-compatible server of one model and many adapters.
class Server {
 public:
  /// Loads everything, and takes the port. `reporter` must outlive the server, and be safe to call
  /// from many threads.
  Server(const Model& model, const ServerOptions& options, Reporter& reporter);
  Server(Server&& other) noexcept;
  Server& operator=(Server&& other) noexcept;
  ~Server();

  /// Such as "http://127.0.0.1:8000".
  std::string url() const;

  /// Answers requests until `stop`, and then finishes those under way. Throws Error if one of the
  /// model's files is changed meanwhile.
  void run();

  /// Any thread may call it, also before `run`.
  void stop();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace graft
