#include "graft/store.h"

#include "fabric/message.h"
#include "fabric/source.h"
#include "platform/error.h"
#include "platform/machine.h"
#include "server/access.h"
#include "server/http/responses.h"
#include "server/openai/fields.h"
#include "server/store/shelf.h"

namespace graft {
namespace {

using namespace server;

constexpr double kClientTimeout = 30;

Index budget_of(const StoreOptions& options) {
  if (options.memory_limit.value_or(1) < 1) fail_input("@memory-limit must be above 0");
  return options.memory_limit.value_or(available_memory() / 2);
}

}  // namespace

class AdapterStore::State {
 public:
  State(const StoreOptions& options, Reporter& reporter)
      : reporter_(reporter),
        access_(options.key, {}, options.allowed_hosts),
        shelf_(options.folder, budget_of(options), reporter),
        listener_(options.host, options.port, Connection::Seconds(kClientTimeout)),
        source_(options.fabric, [&reporter](const std::string& text) { reporter.warning(text); }) {
    check_exposure(listener_, options.host, !options.key.empty(), options.no_auth,
                   "GRAFT_ADMIN_KEY", reporter);
    shelf_.fill();
    reporter.notice(fmt::format("libfabric's provider: {}", source_.providers().front()));
  }

  Listener& listener() { return listener_; }

  void run() {
    const auto serve = [this](Connection& connection) {
      answer_requests(connection, reporter_,
                      [&](const RequestHead& head) { dispatch(connection, head); });
    };
    listener_.run(serve, error_body({503, "the store has too many connections; try again"}));
  }

 private:
  void dispatch(Connection& connection, const RequestHead& head) {
    access_.check(head, head.path == "/health" ? Right::None : Right::Administer);
    if (head.path == "/health") return respond(connection, {{"status", "ok"}});
    const std::array routes = {fabric::kListRoute, fabric::kOpenRoute, fabric::kCloseRoute};
    if (std::ranges::find(routes, head.path) == routes.end()) {
      throw HttpError(404, fmt::format("a store has no route {:.200}; `graft serve --peer` reads "
                                       "from it, and answers clients",
                                       head.path));
    }
    if (head.method != "POST") throw HttpError(405, fmt::format("{} takes POST", head.path));
    const Json body = parse_body(connection.read_body());
    fabric::check_protocol(body);
    const fabric::Message request(body, "the request");
    connection.respond(200, "application/json",
                       head.path == fabric::kListRoute   ? list(request)
                       : head.path == fabric::kOpenRoute ? open(request, connection)
                                                         : close(request));
  }

  std::string list(const fabric::Message& request) const {
    const auto names = request.has("names") ? std::optional(request.texts("names")) : std::nullopt;
    const fabric::Revisions revisions = shelf_.revisions(names);
    // Filled as a list, since each insertion would search the object.
    Json::object_t adapters;
    Json::object_t::Container& pairs = adapters;
    for (const auto& [name, revision] : revisions) pairs.emplace_back(name, revision);
    return fabric::write_message({{"adapters", std::move(adapters)}});
  }

  std::string open(const fabric::Message& request, const Connection& connection) {
    const std::string& name = request.text("name");
    const std::vector<std::string> providers = request.texts("providers");
    const std::chrono::milliseconds wait(
        request.has("wait_ms") ? request.count("wait_ms", fabric::kMaxRoomWait.count()) : 0);
    const fabric::Clock::time_point deadline = fabric::Clock::now() + wait;
    const std::optional<Shelf::Item> item = shelf_.take(name, [&] {
      connection.check_present();
      return fabric::Clock::now() < deadline;
    });
    if (!item) {
      throw HttpError(404, fmt::format("there is no adapter '{:.200}'", name), "name",
                      "model_not_found");
    }
    const fabric::Offer offer = source_.offer(item->image, providers, connection.local_host());
    return fabric::write_message({{"revision", item->revision}, {"offer", offer.to_json()}},
                                 item->image->manifest());
  }

  std::string close(const fabric::Message& request) {
    source_.close(request.word("id"), fabric::Source::Outcome::AllRead);
    return fabric::write_message({});
  }

  Reporter& reporter_;
  Access access_;
  Shelf shelf_;
  Listener listener_;
  fabric::Source source_;
};

AdapterStore::AdapterStore(const StoreOptions& options, Reporter& reporter)
    : state_(std::make_unique<State>(options, reporter)) {}
AdapterStore::AdapterStore(AdapterStore&& other) noexcept = default;
AdapterStore& AdapterStore::operator=(AdapterStore&& other) noexcept = default;
AdapterStore::~AdapterStore() = default;

std::string AdapterStore::url() const { return state_->listener().url(); }
void AdapterStore::run() { state_->run(); }
void AdapterStore::stop() { state_->listener().stop(); }

}  // namespace graft
