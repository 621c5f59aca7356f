#include "server/capacity.h"

#include <algorithm>

#include "adapters/targets.h"
#include "base/units.h"
#include "runtime/devices.h"

namespace graft::server {
namespace {

// The program, its tokenizer, its connections, and BodyMemory's 64 MB.
constexpr Index kProgramBytes = 128'000'000;
constexpr Index kPrefillTokensBesideDecode = 128;

void check_range(std::string_view flag, Index value, Index min, Index max) {
  if (value < min || value > max) fail_input("{} must be from {} to {}", flag, min, max);
}

Capacity plan_slots(const ServerOptions& options, const ModelWeights& model,
                    std::span<const AdapterData> pinned, Index max_loras) {
  std::set<ModuleId> covered = find_slot_targets(model.modules(), options.slots.targets);
  if (max_loras == 0) covered.clear();
  for (const AdapterData& adapter : pinned) {
    for (const LoraPair& pair : adapter.pairs) covered.insert(pair.module);
  }
  return {{model.modules(), covered, options.slots.max_rank, slot_type(options.runtime.precision)},
          std::ssize(pinned) + (max_loras == 0 ? 0 : max_loras + 1),
          max_loras};
}

// Without a folder or a peer, slots serve only for adapters that a trainer may come to publish. So
// they get no more than a quarter of the `spare` bytes.
Capacity plan_slots_within(const ServerOptions& options, const ModelWeights& model,
                           std::span<const AdapterData> pinned, Index spare) {
  Capacity wanted = plan_slots(options, model, pinned, options.max_loras);
  if (!options.adapter_dir.empty() || !options.peers.empty()) return wanted;
  const Index fitting = spare / 4 / wanted.layout.bytes() - std::ssize(pinned) - 1;
  return plan_slots(options, model, pinned, std::clamp<Index>(fitting, 0, options.max_loras));
}

// The largest step: a chunk of prefill that is scored, beside every other sequence's decode.
Index step_bytes(ModelRuntime& runtime, Index sequences) {
  const std::vector<TokenId> tokens(Scheduler::kMaxBatchedTokens + sequences);
  std::vector<TokenId> labels(tokens.size(), kNoLabel);
  const Index outputs = sequences + Scheduler::kScoredTokens;
  std::fill(labels.end() - outputs, labels.end(), 0);
  Batch batch;
  batch.add_labelled(tokens, labels);
  // A row that is fetched, and its changed copy.
  const Index logits = storage_bytes(DType::F32, 2 * runtime.model().spec().vocabulary);
  return runtime.decoder().measure_logits(batch).total() + logits;
}

Index wanted_length(const ServerOptions& options, const ModelSpec& spec) {
  const Index length = options.max_model_len.value_or(spec.max_positions);
  if (length > spec.max_positions) {
    fail_input("@max-model-len={} is more than the model's {} positions", length,
               spec.max_positions);
  }
  if (length < 2) fail_input("@max-model-len must be at least 2");
  return length;
}

// Recurrent states get at most half of the KV cache's bytes, if there are pages too.
SchedulerLimits divide_kv_cache(const KvCache::Costs& costs, Index bytes, Index sequences,
                                Index length) {
  SchedulerLimits limits{.sequences = sequences,
                         .prefill_tokens_beside_decode = kPrefillTokensBesideDecode};
  if (costs.state > 0) {
    const Index states = bytes / (costs.page > 0 ? 2 : 1) / costs.state;
    limits.sequences = std::clamp<Index>(states - states / 4, 1, sequences);
    limits.spare_states = std::clamp<Index>(states - limits.sequences, 0, 2 * sequences);
  }
  // As many again as the sequences can hold are left for prefixes.
  limits.pages = std::min(costs.pages_within(bytes, limits.sequences + limits.spare_states),
                          2 * limits.sequences * pages_for(length));
  return limits;
}

}  // namespace

Capacity plan_capacity(const ServerOptions& options, ModelRuntime& runtime,
                       std::span<const AdapterData> pinned, Reporter& reporter) {
  check_range(option("max-loras"), options.max_loras, 1, 4096);
  check_range(option("max-num-seqs"), options.max_num_seqs, 1, 4096);
  check_range(option("max-queue"), options.max_queue, 0, 65536);
  const ModelWeights& model = runtime.model();
  const Backend& backend = runtime.backend();
  const ModelSpec& spec = model.spec();
  const Index max_length = wanted_length(options, spec);

  // A GPU has the weights by now. Mapped files do not count as used.
  const bool on_gpu = backend.caps().has_own_memory;
  const Index available = backend.free_memory() + (on_gpu ? model.weight_bytes() : 0);
  const Index limit = options.memory_limit.value_or(available);
  if (on_gpu && limit > available) {
    fail_input("@memory-limit is {}, and the GPU has {} to give", format_bytes(limit),
               format_bytes(available));
  }
  const Index fixed = (on_gpu ? 0 : kProgramBytes) + model.weight_bytes() +
                      step_bytes(runtime, options.max_num_seqs);
  if (options.memory_limit && fixed >= limit) {
    fail_input("the weights and a step need {}, which is more than @memory-limit",
               format_bytes_rounded_up(fixed));
  }
  if (on_gpu && fixed >= limit) {
    fail_input(
        "the weights and a step need {}, and the GPU has {} for them; use @quantize, a lower "
        "@max-num-seqs, or @device=cpu",
        format_bytes_rounded_up(fixed), format_bytes(limit));
  }
  // Mapped weights that do not fit are read again from the disk, which is slow but works.
  const bool takes_all = options.memory_limit || on_gpu;
  Index left = takes_all ? limit - fixed : std::max(limit - fixed, limit / 4);
  const KvCache::Costs costs = KvCache::costs(spec, backend);
  const Index one_sequence = pages_for(max_length) * costs.page + costs.state;
  Capacity capacity = plan_slots_within(options, model, pinned, left - one_sequence);
  capacity.max_length = max_length;
  check_pool_fits(capacity.layout, capacity.slots, left);
  left -= capacity.slots * capacity.layout.bytes();
  if (!takes_all) left /= 2;

  capacity.limits = divide_kv_cache(costs, left, options.max_num_seqs, capacity.max_length);
  const Index tokens = capacity.limits.pages * kPageTokens;
  if (tokens < capacity.max_length && (options.max_model_len || tokens == 0)) {
    fail_input(
        "a sequence of {} tokens needs a KV cache of {}, but {} is left; lower @max-model-len or "
        "raise @memory-limit",
        capacity.max_length, format_bytes_rounded_up(one_sequence), format_bytes(left));
  }
  if (tokens < capacity.max_length) {
    reporter.warning(format_message(
        "the KV cache holds only {} of the model's {} positions; @memory-limit gives it more",
        tokens, std::exchange(capacity.max_length, tokens)));
  }
  const SchedulerLimits& limits = capacity.limits;
  reporter.notice(
      fmt::format("KV cache: {} tokens for up to {} sequences, {}", tokens, limits.sequences,
                  format_bytes(limits.pages * costs.page +
                               (limits.sequences + limits.spare_states) * costs.state)));
  if (capacity.max_loras < options.max_loras) {
    reporter.notice(format_message(
        "memory leaves room for {} published adapters at once; a lower @max-lora-rank gives more",
        capacity.max_loras));
  }
  if (capacity.slots > 0) {
    reporter.notice(fmt::format("adapter pool: {} slots of rank {} in {}, {}", capacity.slots,
                                capacity.layout.max_rank(), dtype_name(capacity.layout.type()),
                                format_bytes(capacity.slots * capacity.layout.bytes())));
  }
  return capacity;
}

}  // namespace graft::server
