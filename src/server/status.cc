#include "server/status.h"

#include <algorithm>
#include <array>

#include "base/json.h"

namespace graft::server {
namespace {

constexpr std::array kStates = {"free", "loading", "serving", "draining"};

class Metrics {
 public:
  void declare(std::string_view name, std::string_view help) {
    name_ = name;
    text_ += fmt::format("# HELP graft_{0} {1}\n# TYPE graft_{0} {2}\n", name, help,
                         name.ends_with("_total") ? "counter" : "gauge");
  }

  template <class Number>
  void sample(std::string_view labels, Number value) {
    text_ += fmt::format("graft_{}{} {}\n", name_, labels, value);
  }

  template <class Number>
  void add(std::string_view name, Number value, std::string_view help) {
    declare(name, help);
    sample("", value);
  }

  const std::string& text() const { return text_; }

 private:
  std::string_view name_;
  std::string text_;
};

}  // namespace

std::string metrics_text(const InferenceLoop::Status& model,
                         const AdapterRegistry::Status& adapters,
                         const std::map<int, Index>& responses) {
  Metrics metrics;
  metrics.declare("responses_total", "Requests that were answered, by HTTP status");
  for (const auto& [status, count] : responses) {
    metrics.sample(fmt::format("{{status=\"{}\"}}", status), count);
  }
  metrics.add("sequences_running", model.running, "Sequences in the batch");
  metrics.add("sequences_waiting", model.waiting, "Sequences that wait for room in the batch");
  metrics.add("cache_pages_held", model.held_pages, "Pages of 64 tokens that sequences hold");
  metrics.add("cache_pages", model.pages, "Pages in the KV cache");
  metrics.add("steps_total", model.steps, "Steps of the model");
  metrics.add("step_seconds_total", model.busy_seconds, "Time spent in them");
  metrics.add("prompt_tokens_total", model.totals.prompt_tokens, "Tokens of prompts");
  metrics.add("cached_prompt_tokens_total", model.totals.cached_prompt_tokens,
              "Those found in the prefix cache");
  metrics.add("generated_tokens_total", model.totals.generated_tokens, "Tokens of answers");
  metrics.add("preemptions_total", model.totals.preemptions,
              "Sequences preempted for lack of KV cache pages");
  metrics.declare("lora_slots", "Adapter slots, by state");
  for (std::size_t state = 0; state < kStates.size(); ++state) {
    metrics.sample(fmt::format("{{state=\"{}\"}}", kStates[state]),
                   std::ranges::count(adapters.slots, static_cast<SlotTable::State>(state),
                                      &SlotTable::Slot::state));
  }
  metrics.add("lora_requests_waiting", adapters.waiting,
              "Requests that wait for an adapter to load");
  metrics.add("lora_loads_total", adapters.loads, "Adapters loaded since the start");
  metrics.add("lora_failed_loads_total", adapters.failed_loads, "Adapters refused");
  metrics.add("lora_evictions_total", adapters.evictions,
              "Adapters that gave their slot to another");
  return metrics.text();
}

Json describe_slots(const AdapterRegistry::Status& adapters) {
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
  return {{"object", "list"}, {"data", std::move(slots)}};
}

}  // namespace graft::server
