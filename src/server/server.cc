#include "graft/server.h"

#include "api/internals.h"
#include "api/runtime.h"
#include "server/capacity.h"
#include "server/http/listener.h"
#include "server/routes.h"

namespace graft {
namespace {

using namespace server;

Listener listen(const ServerOptions& options, Reporter& reporter) {
  constexpr double kMaxTimeout = 86400;
  const bool timeout_fits = options.client_timeout > 0 && options.client_timeout <= kMaxTimeout;
  if (!timeout_fits) {
    fail_input("--client-timeout must be above 0 and at most {:g} seconds", kMaxTimeout);
  }
  Listener listener(options.host, options.port, Connection::Seconds(options.client_timeout));
  const bool is_open = !listener.is_loopback() && options.api_key.empty();
  if (is_open && !options.no_auth) {
    fail_input("--host {} lets other machines in; set GRAFT_API_KEY or --api-key, or add --no-auth",
               options.host);
  }
  if (options.no_auth && !is_open) {
    reporter.warning("--no-auth has no effect on a loopback address or beside a key");
  }
  return listener;
}

std::vector<AdapterData> read_pinned(const ServerOptions& options, const AdapterLoader& loader) {
  std::vector<AdapterData> adapters;
  adapters.reserve(options.adapters.size());
  for (const NamedAdapter& named : options.adapters) adapters.push_back(loader.read(named.path));
  return adapters;
}

}  // namespace

class Server::State {
 public:
  State(const Model& model, const ServerOptions& options, Reporter& reporter)
      : access_(options.api_key, options.admin_key),
        folder_(options.adapter_dir),
        listener_(listen(options, reporter)),
        model_(model),
        checkpoint_(prepare_model(Internals::of(model).checkpoint, options.runtime, reporter)),
        backend_(make_backend(options.runtime, Purpose::Inference)),
        weights_(Weights::load(checkpoint_, nullptr, *backend_)),
        loader_(Internals::of(model).checkpoint, checkpoint_, options.runtime, options.chat,
                reporter),
        pinned_(read_pinned(options, loader_)),
        capacity_(plan_capacity(options, checkpoint_, weights_, *backend_, pinned_, reporter)),
        adapters_(options.model_name.empty() ? Internals::of(model).name : options.model_name,
                  loader_, SlotPool(capacity_.layout, capacity_.slots), options.max_loras, folder_),
        loop_(checkpoint_.spec(), weights_, *backend_, capacity_.limits, reporter),
        answering_(
            adapters_, loop_,
            {checkpoint_.spec().vocabulary, capacity_.max_length,
             capacity_.limits.sequences + options.max_queue},
            loader_.base()->chat ? std::vector<TokenId>() : configured_end_tokens(checkpoint_)),
        routes_(access_, adapters_, loop_, answering_, reporter) {
    for (std::size_t i = 0; i < pinned_.size(); ++i) {
      const auto& [name, path] = options.adapters[i];
      try {
        adapters_.pin(name, path, std::exchange(pinned_[i], {}));
      } catch (const InputError& error) {
        fail_input("{}: {}", path.string(), error.what());
      }
    }
    reporter.notice(
        fmt::format("serving '{}' on {}", adapters_.base_name(), backend_->description()));
  }

  Listener& listener() { return listener_; }

  void run() {
    listener_.run([this](Connection& connection) { routes_.serve(connection); },
                  error_body({503, "the server has too many connections; try again"}));
  }

 private:
  Access access_;
  AdapterFolder folder_;
  Listener listener_;
  Model model_;
  Checkpoint checkpoint_;
  std::unique_ptr<Backend> backend_;
  Weights weights_;
  AdapterLoader loader_;
  std::vector<AdapterData> pinned_;
  Capacity capacity_;
  AdapterRegistry adapters_;
  InferenceLoop loop_;
  Answering answering_;
  Routes routes_;
};

Server::Server(const Model& model, const ServerOptions& options, Reporter& reporter)
    : state_(std::make_unique<State>(model, options, reporter)) {}
Server::Server(Server&& other) noexcept = default;
Server& Server::operator=(Server&& other) noexcept = default;
Server::~Server() = default;

std::string Server::url() const { return state_->listener().url(); }
void Server::run() { state_->run(); }
void Server::stop() { state_->listener().stop(); }

}  // namespace graft
