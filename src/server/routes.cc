#include "server/routes.h"

#include <algorithm>
#include <array>

#include "server/http/responses.h"
#include "server/openai/fields.h"
#include "server/status.h"

namespace graft::server {
namespace {

constexpr std::string_view kModelPrefix = "/v1/models/";

struct StaticFile {
  std::string_view path;
  std::string_view type;
  std::string_view text;
};

constexpr std::array kPage = {
    StaticFile{
        "/",
        "text/html; charset=utf-8",
#include "index.html.inc"
    },
    StaticFile{
        "/page.css",
        "text/css; charset=utf-8",
#include "page.css.inc"
    },
    StaticFile{
        "/page.js",
        "text/javascript; charset=utf-8",
#include "page.js.inc"
    },
};

}  // namespace

Routes::Routes(const Access& access, AdapterRegistry& adapters, Publications& publications,
               const InferenceLoop& loop, Answering& answering, Reporter& reporter)
    : access_(access),
      adapters_(adapters),
      publications_(publications),
      loop_(loop),
      answering_(answering),
      reporter_(reporter) {}

void Routes::serve(Connection& connection) {
  answer_requests(
      connection, reporter_, [&](const RequestHead& head) { dispatch(connection, head); },
      [this](int status) { count(status); });
}

void Routes::dispatch(Connection& connection, const RequestHead& head) {
  struct Route {
    std::string_view method;
    std::string_view path;
    Right right;
    void (Routes::*handle)(const Call&);
  };
  static constexpr std::array kRoutes = {
      Route{"GET", "/", Right::None, &Routes::page},
      Route{"GET", "/page.css", Right::None, &Routes::page},
      Route{"GET", "/page.js", Right::None, &Routes::page},
      Route{"GET", "/health", Right::None, &Routes::health},
      Route{"GET", "/metrics", Right::Use, &Routes::metrics},
      Route{"GET", "/v1/models", Right::Use, &Routes::models},
      Route{"GET", kModelPrefix, Right::Use, &Routes::model},
      Route{"GET", "/v1/lora_slots", Right::Use, &Routes::slots},
      Route{"POST", "/v1/chat/completions", Right::Use, &Routes::chat},
      Route{"POST", "/v1/completions", Right::Use, &Routes::complete},
      Route{"POST", "/v1/load_lora_adapter", Right::Administer, &Routes::load},
      Route{"POST", "/v1/unload_lora_adapter", Right::Administer, &Routes::unload},
      Route{"POST", fabric::kHelloRoute, Right::Administer, &Routes::hello},
      Route{"POST", fabric::kPublishRoute, Right::Administer, &Routes::publish},
  };
  const std::string_view path =
      head.path.starts_with(kModelPrefix) ? kModelPrefix : std::string_view(head.path);
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  // Before the body, which a stranger may not make the server hold.
  access_.check(head, route != kRoutes.end() ? route->right : Right::Use);
  if (route == kRoutes.end()) {
    throw HttpError(
        404, fmt::format("there is no route {:.200}; a client's base URL ends in /v1", path));
  }
  if (route->method != (head.method == "HEAD" ? "GET" : head.method)) {
    throw HttpError(405, fmt::format("{} takes {}", route->path, route->method));
  }
  Json body;
  if (route->method == "POST") {
    body = parse_body(connection.read_body(), kMaxBodyValues + answering_.max_length());
  }
  (this->*route->handle)({connection, head, body});
}

void Routes::count(int status) {
  const std::scoped_lock lock(mutex_);
  ++responses_[status];
}

void Routes::page(const Call& call) {
  const StaticFile& file = *std::ranges::find(kPage, call.head.path, &StaticFile::path);
  call.connection.respond(200, file.type, file.text);
}

void Routes::health(const Call& call) { respond(call.connection, {{"status", "ok"}}); }

void Routes::metrics(const Call& call) {
  std::unique_lock lock(mutex_);
  const std::map<int, Index> responses = responses_;
  lock.unlock();
  call.connection.respond(200, "text/plain; version=0.0.4; charset=utf-8",
                          metrics_text(loop_.status(), adapters_.status(), responses));
}

Json Routes::describe_model(const std::string& name) const {
  return {{"id", name},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "graft"},
          {"parent", name == adapters_.base_name() ? Json() : Json(adapters_.base_name())},
          {"max_model_len", answering_.max_length()}};
}

void Routes::models(const Call& call) {
  std::vector<std::string> names = adapters_.names();
  names.insert(names.begin(), adapters_.base_name());
  // Many clients take the first.
  std::ranges::stable_partition(names,
                                [&](const auto& name) { return name == adapters_.main_name(); });
  Json list = Json::array();
  for (const std::string& name : names) list.push_back(describe_model(name));
  respond(call.connection, {{"object", "list"}, {"data", std::move(list)}});
}

void Routes::model(const Call& call) {
  const std::string name = call.head.path.substr(kModelPrefix.size());
  adapters_.check_known(name);
  respond(call.connection, describe_model(name));
}

void Routes::slots(const Call& call) {
  respond(call.connection, describe_slots(adapters_.status()));
}

void Routes::answer(Api api, const Call& call) {
  answering_.answer(api, std::move(call.body), presented_key(call.head), call.connection);
}

void Routes::chat(const Call& call) { answer(Api::Chat, call); }
void Routes::complete(const Call& call) { answer(Api::Completions, call); }

void Routes::load(const Call& call) {
  Fields fields(call.body);
  const std::string name = fields.text("lora_name");
  const bool has_path = fields.take("lora_path") != nullptr || !adapters_.has_peers();
  const auto path = has_path ? std::optional<Path>(fields.text("lora_path")) : std::nullopt;
  const bool in_place = fields.flag("load_inplace");
  fields.refuse_others();
  adapters_.load(name, path, in_place, [&] { call.connection.check_present(); });
  publications_.await_disk(name);
  reporter_.notice(fmt::format("loaded the adapter '{}'", name));
  respond(call.connection, describe_model(name));
}

void Routes::unload(const Call& call) {
  Fields fields(call.body);
  const std::string name = fields.text("lora_name");
  fields.refuse_others();
  adapters_.unload(name);
  publications_.await_disk(name);
  reporter_.notice(fmt::format("unloaded the adapter '{}'", name));
  respond(call.connection, {{"id", name}, {"object", "model"}, {"deleted", true}});
}

void Routes::hello(const Call& call) {
  call.connection.respond(200, "application/json", publications_.hello(call.body, call.connection));
}

void Routes::publish(const Call& call) {
  call.connection.respond(200, "application/json",
                          publications_.publish(call.body, call.connection, reporter_));
}

}  // namespace graft::server
