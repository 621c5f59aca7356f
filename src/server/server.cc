#include "graft/server.h"
#include "adapters/untrained_tokens.h"
#include "api/internals.h"
#include "server/adapters/peer_watch.h"
#include "server/adapters/served_adapter.h"
#include "server/capacity.h"
#include "server/http/listener.h"
#include "server/http/responses.h"
#include "server/routes.h"
#include "weights/lazy_module.h"

namespace graft {
namespace {

using namespace server;

Connection::Seconds checked_timeout(double seconds, std::string_view flag) {
  constexpr double kMaxTimeout = 86400;
  const bool fits = seconds > 0 && seconds <= kMaxTimeout;
  if (!fits) fail_input("{} must be above 0 and at most {:g} seconds", flag, kMaxTimeout);
  return Connection::Seconds(seconds);
}

Listener listen(const ServerOptions& options, Reporter& reporter) {
  Listener listener(options.host, options.port,
                    checked_timeout(options.client_timeout, option("client-timeout")));
  check_exposure(listener, options.host, !options.api_key.empty(), options.no_auth,
                 format_message("GRAFT_API_KEY or @api-key"), reporter);
  return listener;
}

std::vector<AdapterData> read_pinned(const ServerOptions& options, const AdapterLoader& loader) {
  std::vector<AdapterData> adapters;
  adapters.reserve(options.adapters.size());
  for (const NamedAdapter& named : options.adapters) adapters.push_back(loader.read(named.path));
  return adapters;
}

// An adapter that is named as the model takes the model's name, and its base keeps its own.
ServerOptions with_named_adapter(const Model& model, ServerOptions options) {
  const auto& opened = Internals::of(model);
  if (opened.place.adapter.empty()) return options;
  std::string name = std::exchange(options.model_name, "");
  if (name.empty()) {
    // A shell completes a folder's name with a slash.
    name = opened.given_name.substr(0, opened.given_name.find_last_not_of('/') + 1);
    if (name == "." || name == "..") name = canonical(opened.place.adapter).filename();
  }
  options.adapters.insert(options.adapters.begin(), {name, opened.place.adapter});
  options.runtime = runtime_for(model, options.runtime);
  return options;
}

// `options`, with the head among the slots' targets if `model` has untrained tokens. Training adds
// a pair for their rows unasked, so a server must take one unasked.
ServerOptions with_room_for_token_rows(ServerOptions options, const ModelWeights& model,
                                       const ServedAdapter& base) {
  if (!base.chat) return options;
  const LazyTensor head = lazy_module(model.tensors(model.modules().size() - 1)).weight;
  if (!find_untrained_tokens(head, base.chat->assets().tokenizer).ids.empty()) {
    options.slots.targets.push_back(model.modules().back().name);
  }
  return options;
}

}  // namespace

class Server::State {
 public:
  State(const Model& model, const ServerOptions& options, Reporter& reporter)
      : access_(options.api_key, options.admin_key, options.allowed_hosts),
        folder_(options.adapter_dir),
        listener_(listen(options, reporter)),
        puller_(options.fabric, checked_timeout(options.peer_timeout, option("peer-timeout"))),
        peers_(options.peers, access_.admin_key(), puller_, reporter),
        model_(model),
        kept_(StateFolder(options, Internals::of(model).name, listener_.address(), reporter),
              Internals::of(model_).model_weights, reporter),
        runtime_(
            ModelRuntime::open(Internals::of(model).model_weights, {}, options.runtime, reporter)),
        loader_(Internals::of(model).model_weights, *runtime_, Internals::of(model).base_check,
                options.chat, reporter),
        pinned_(read_pinned(options, loader_)),
        capacity_(
            plan_capacity(with_room_for_token_rows(options, runtime_->model(), *loader_.base()),
                          *runtime_, pinned_, reporter)),
        adapters_(options.model_name.empty() ? Internals::of(model).name : options.model_name,
                  loader_, SlotPool(capacity_.layout, capacity_.slots, &runtime_->backend()),
                  capacity_.max_loras, folder_, peers_),
        publications_(adapters_, kept_, puller_, !access_.admin_key().empty()),
        loop_(
            *runtime_, capacity_.limits, [this] { listener_.stop(); }, reporter),
        answering_(
            adapters_, loop_,
            {runtime_->model().spec().vocabulary, capacity_.max_length,
             capacity_.limits.sequences + options.max_queue},
            loader_.base()->chat ? std::vector<TokenId>() : end_tokens_of(runtime_->model())),
        routes_{access_, adapters_, publications_, loop_, answering_, reporter} {
    if (options.fabric != Fabric::Auto) puller_.providers();
    for (std::size_t i = 0; i < pinned_.size(); ++i) {
      const auto& [name, path] = options.adapters[i];
      try {
        adapters_.pin(name, path, std::exchange(pinned_[i], {}));
      } catch (const InputError& error) {
        fail_input("{}: {}", path.string(), error.what());
      }
    }
    if (!Internals::of(model).place.adapter.empty()) {
      adapters_.set_main_name(options.adapters.front().name);
    }
    publications_.restore(options.adapters, folder_, reporter);
    peer_watch_.emplace(adapters_, peers_, reporter);
    reporter.notice(fmt::format("serving '{}' on {}", adapters_.main_name(),
                                runtime_->backend().description()));
  }

  Listener& listener() { return listener_; }

  void run() {
    listener_.run([this](Connection& connection) { routes_.serve(connection); },
                  error_body({503, "the server has too many connections; try again"}));
    loop_.check_weights_held();
  }

 private:
  Access access_;
  AdapterFolder folder_;
  Listener listener_;
  fabric::Puller puller_;
  PeerStores peers_;
  Model model_;
  KeptPublications kept_;
  std::unique_ptr<ModelRuntime> runtime_;
  AdapterLoader loader_;
  std::vector<AdapterData> pinned_;
  Capacity capacity_;
  AdapterRegistry adapters_;
  Publications publications_;
  InferenceLoop loop_;
  Answering answering_;
  Routes routes_;
  std::optional<PeerWatch> peer_watch_;
};

Server::Server(const Model& model, const ServerOptions& options, Reporter& reporter)
    : state_(std::make_unique<State>(model, with_named_adapter(model, options), reporter)) {}
Server::Server(Server&& other) noexcept = default;
Server& Server::operator=(Server&& other) noexcept = default;
Server::~Server() = default;

std::string Server::url() const { return state_->listener().url(); }
void Server::run() { state_->run(); }
void Server::stop() { state_->listener().stop(); }

}  // namespace graft
