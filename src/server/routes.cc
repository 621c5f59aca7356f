#include "server/routes.h"

#include <algorithm>
#include <array>

#include "base/json.h"
#include "server/http/responses.h"
#include "server/openai/fields.h"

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

struct Call {
  Routes& server;
  Connection& connection;
  const RequestHead& head;
  /// Of a POST.
  Json& body;
};

void page(const Call& call) {
  const StaticFile& file = *std::ranges::find(kPage, call.head.path, &StaticFile::path);
  call.connection.respond(200, file.type, file.text);
}

void health(const Call& call) { respond(call.connection, {{"status", "ok"}}); }

constexpr std::array kStates = {"free", "loading", "serving", "draining"};

// In Prometheus's text format.
void metrics(const Call& call) {
  std::unique_lock lock(call.server.mutex);
  const std::map<int, Index> responses = call.server.responses;
  lock.unlock();
  const InferenceLoop::Status model = call.server.loop.status();
  const AdapterRegistry::Status adapters = call.server.adapters.status();
  std::string text;
  const auto declare = [&](std::string_view name, std::string_view help) {
    text += fmt::format("# HELP graft_{0} {1}\n# TYPE graft_{0} {2}\n", name, help,
                        name.ends_with("_total") ? "counter" : "gauge");
  };
  const auto add = [&](std::string_view name, auto value, std::string_view help) {
    declare(name, help);
    text += fmt::format("graft_{} {}\n", name, value);
  };

  declare("responses_total", "Requests that were answered, by HTTP status");
  for (const auto& [status, count] : responses) {
    text += fmt::format("graft_responses_total{{status=\"{}\"}} {}\n", status, count);
  }
  add("sequences_running", model.running, "Sequences in the batch");
  add("sequences_waiting", model.waiting, "Sequences that wait for room in the batch");
  add("cache_pages_held", model.held_pages, "Pages of 64 tokens that sequences hold");
  add("cache_pages", model.pages, "Pages in the KV cache");
  add("steps_total", model.steps, "Steps of the model");
  add("step_seconds_total", model.busy_seconds, "Time spent in them");
  add("prompt_tokens_total", model.totals.prompt_tokens, "Tokens of prompts");
  add("cached_prompt_tokens_total", model.totals.cached_prompt_tokens,
      "Those found in the prefix cache");
  add("generated_tokens_total", model.totals.generated_tokens, "Tokens of answers");
  add("preemptions_total", model.totals.preemptions,
      "Sequences preempted for lack of KV cache pages");
  declare("lora_slots", "Adapter slots, by state");
  for (std::size_t state = 0; state < kStates.size(); ++state) {
    text += fmt::format("graft_lora_slots{{state=\"{}\"}} {}\n", kStates[state],
                        std::ranges::count(adapters.slots, static_cast<SlotTable::State>(state),
                                           &SlotTable::Slot::state));
  }
  add("lora_requests_waiting", adapters.waiting, "Requests that wait for an adapter to load");
  add("lora_loads_total", adapters.loads, "Adapters loaded since the start");
  add("lora_failed_loads_total", adapters.failed_loads, "Adapters refused");
  add("lora_evictions_total", adapters.evictions, "Adapters that gave their slot to another");
  call.connection.respond(200, "text/plain; version=0.0.4; charset=utf-8", text);
}

void slots(const Call& call) {
  const AdapterRegistry::Status adapters = call.server.adapters.status();
  Json slots = Json::array();
  for (const SlotTable::Slot& slot : adapters.slots) {
    const bool has_step = slot.adapter && slot.adapter->provenance.step;
    slots.push_back({{"state", kStates.at(static_cast<std::size_t>(slot.state))},
                     {"name", slot.name.empty() ? Json() : Json(slot.name)},
                     {"rank", slot.adapter ? Json(slot.adapter->rank) : Json()},
                     {"system_fingerprint", slot.adapter ? Json(slot.adapter->version) : Json()},
                     {"step", has_step ? Json(*slot.adapter->provenance.step) : Json()},
                     {"pinned", slot.pinned},
                     {"requests", slot.users}});
  }
  respond(call.connection, {{"object", "list"}, {"data", std::move(slots)}});
}

Json describe_model(const Routes& server, const std::string& name) {
  return {
      {"id", name},
      {"object", "model"},
      {"created", server.started},
      {"owned_by", "graft"},
      {"parent", name == server.adapters.base_name() ? Json() : Json(server.adapters.base_name())},
      {"max_model_len", server.answering.max_length()}};
}

void models(const Call& call) {
  std::vector<std::string> names = call.server.adapters.names();
  names.insert(names.begin(), call.server.adapters.base_name());
  // Many clients take the first.
  std::ranges::stable_partition(
      names, [&](const auto& name) { return name == call.server.adapters.main_name(); });
  Json list = Json::array();
  for (const std::string& name : names) list.push_back(describe_model(call.server, name));
  respond(call.connection, {{"object", "list"}, {"data", std::move(list)}});
}

void model(const Call& call) {
  const std::string name = call.head.path.substr(kModelPrefix.size());
  call.server.adapters.check_known(name);
  respond(call.connection, describe_model(call.server, name));
}

template <Api kApi>
void answer(const Call& call) {
  call.server.answering.answer(kApi, std::move(call.body), presented_key(call.head),
                               call.connection);
}

void load(const Call& call) {
  Fields fields(call.body);
  const std::string name = fields.text("lora_name");
  const bool has_path = fields.take("lora_path") != nullptr || !call.server.adapters.has_peers();
  const auto path = has_path ? std::optional<Path>(fields.text("lora_path")) : std::nullopt;
  const bool in_place = fields.flag("load_inplace");
  fields.refuse_others();
  call.server.adapters.load(name, path, in_place, [&] { call.connection.check_present(); });
  call.server.publications.await_disk(name);
  call.server.reporter.notice(fmt::format("loaded the adapter '{}'", name));
  respond(call.connection, describe_model(call.server, name));
}

void unload(const Call& call) {
  Fields fields(call.body);
  const std::string name = fields.text("lora_name");
  fields.refuse_others();
  call.server.adapters.unload(name);
  call.server.publications.await_disk(name);
  call.server.reporter.notice(fmt::format("unloaded the adapter '{}'", name));
  respond(call.connection, {{"id", name}, {"object", "model"}, {"deleted", true}});
}

void hello(const Call& call) {
  call.connection.respond(200, "application/json",
                          call.server.publications.hello(call.body, call.connection));
}

void publish(const Call& call) {
  call.connection.respond(
      200, "application/json",
      call.server.publications.publish(call.body, call.connection, call.server.reporter));
}

void dispatch(Routes& server, Connection& connection, const RequestHead& head) {
  struct Route {
    std::string_view method;
    std::string_view path;
    Right right;
    void (*handle)(const Call&);
  };
  static constexpr std::array kRoutes = {
      Route{"GET", "/", Right::None, page},
      Route{"GET", "/page.css", Right::None, page},
      Route{"GET", "/page.js", Right::None, page},
      Route{"GET", "/health", Right::None, health},
      Route{"GET", "/metrics", Right::Use, metrics},
      Route{"GET", "/v1/models", Right::Use, models},
      Route{"GET", kModelPrefix, Right::Use, model},
      Route{"GET", "/v1/lora_slots", Right::Use, slots},
      Route{"POST", "/v1/chat/completions", Right::Use, answer<Api::Chat>},
      Route{"POST", "/v1/completions", Right::Use, answer<Api::Completions>},
      Route{"POST", "/v1/load_lora_adapter", Right::Administer, load},
      Route{"POST", "/v1/unload_lora_adapter", Right::Administer, unload},
      Route{"POST", fabric::kHelloRoute, Right::Administer, hello},
      Route{"POST", fabric::kPublishRoute, Right::Administer, publish},
  };
  const std::string_view path =
      head.path.starts_with(kModelPrefix) ? kModelPrefix : std::string_view(head.path);
  const auto* route = std::ranges::find(kRoutes, path, &Route::path);
  // Before the body, which a stranger may not make the server hold.
  server.access.check(head, route != kRoutes.end() ? route->right : Right::Use);
  if (route == kRoutes.end()) {
    throw HttpError(
        404, fmt::format("there is no route {:.200}; a client's base URL ends in /v1", path));
  }
  if (route->method != (head.method == "HEAD" ? "GET" : head.method)) {
    throw HttpError(405, fmt::format("{} takes {}", route->path, route->method));
  }
  Json body;
  if (route->method == "POST") {
    body = parse_body(connection.read_body(), kMaxBodyValues + server.answering.max_length());
  }
  route->handle({server, connection, head, body});
}

}  // namespace

void Routes::serve(Connection& connection) {
  const auto count = [this](int status) {
    const std::scoped_lock lock(mutex);
    ++responses[status];
  };
  answer_requests(
      connection, reporter, [&](const RequestHead& head) { dispatch(*this, connection, head); },
      count);
}

}  // namespace graft::server
