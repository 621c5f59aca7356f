#include "train/planner/memory_plan.h"

#include <algorithm>

#include "base/units.h"

namespace graft {
namespace {

// The program, the tokenizer and the threads' own buffers.
constexpr Index kProgramBytes = 64'000'000;

// Upper bounds on the backend's own buffers, in f32 values for each token: a transposed gradient,
// attention's partial sums, or what lies between an expert's layers.
Index workspace_width(const AttentionSpec& mixer) {
  return 2 * (16 + mixer.num_kv_heads) * mixer.head_size + (mixer.sinks ? mixer.heads : 0);
}
Index workspace_width(const MlaSpec& mixer) {
  return (16 + mixer.heads) * (mixer.qk_nope_head_dim + mixer.qk_rope_head_dim + mixer.value_size);
}
Index workspace_width(const GatedDeltaNetSpec& mixer) {
  return std::max(2 * mixer.value_heads * (mixer.key_size + 2), mixer.channels());
}
Index workspace_width(const DenseFeedForwardSpec& layer) { return 2 * layer.width; }
Index workspace_width(const ExpertsSpec& layer) {
  return 6 * layer.width + 2 * std::max(layer.shared_width, layer.dense ? layer.dense->width : 0);
}

Batch batch_of(Index tokens, Batch batch) {
  const std::vector<TokenId> sequence(batch.whole_sequences ? tokens : tokens + 1);
  batch.add_labelled(sequence, sequence);
  return batch;
}

Batch batch_of_many(Index tokens, Index sequences, Batch batch) {
  for (Index i = 0; i < sequences; ++i)
    batch = batch_of((tokens + i) / sequences, std::move(batch));
  return batch;
}

// A branch that gathers all tokens, and whose own is the only one that they predict.
Batch branching_batch_of(Index tokens, const Batch& settings) {
  Batch batch = batch_of(tokens - 1, settings);
  const std::vector<TokenId> sequence(tokens + 1);
  std::vector<TokenId> labels(sequence.size(), kNoLabel);
  labels.back() = 0;
  batch.add_labelled(sequence, labels, 0, tokens - 1);
  return batch;
}

Index workspace_bytes(const ModelSpec& spec, Index tokens) {
  Index width = spec.streams.count * spec.hidden;
  for (const BlockSpec& block : spec.blocks) {
    const auto widen = [&](const auto& layer) { width = std::max(width, workspace_width(layer)); };
    std::visit(widen, block.mixer);
    std::visit(widen, block.feed_forward);
  }
  return storage_bytes(DType::F32, tokens * width);
}

// In proportion to a step's time. Running a block again adds about half to it.
double cost_of(const MemoryPlan& plan, const MemoryNeeds& needs) {
  const auto tokens =
      static_cast<double>(std::max(plan.micro_batch_tokens, needs.longest_sequence));
  const double fresh = std::max(tokens - static_cast<double>(needs.shared_tokens), 1.0);
  return tokens / fresh * (1 + 0.5 * plan.checkpointed_blocks / std::max(needs.blocks, 1));
}

}  // namespace

Index micro_batch_size_factor(const ModelSpec& spec) {
  constexpr Index kMaxFactor = 8;
  Index factor = 1;
  for (const BlockSpec& block : spec.blocks) {
    if (const auto* layer = std::get_if<ExpertsSpec>(&block.feed_forward)) {
      factor = std::max(factor, layer->routing.experts / layer->routing.chosen / 2);
    }
  }
  return std::min(factor, kMaxFactor);
}

MemoryPlan strictest(std::span<const MemoryPlan> plans) {
  return {std::ranges::min(plans, {}, &MemoryPlan::micro_batch_tokens).micro_batch_tokens,
          std::ranges::max(plans, {}, &MemoryPlan::checkpointed_blocks).checkpointed_blocks};
}

MemoryPlan MemoryPlanner::measure(const MemoryNeeds& needs, Index micro_batch_tokens,
                                  int checkpointed) const {
  const Index tokens =
      std::max(std::min(micro_batch_tokens, needs.step_tokens), needs.longest_sequence);
  PassMemory pass = decoder_.measure(batch_of(tokens, settings_),
                                     {.checkpointed_blocks = checkpointed,
                                      .balance_scale = settings_.whole_sequences ? 1.0F : 0,
                                      .weights = weights_});
  if (needs.shared_tokens > 0 && tokens > 1) {
    const PassMemory branching =
        decoder_.measure(branching_batch_of(tokens, settings_),
                         {.checkpointed_blocks = checkpointed, .weights = weights_});
    pass.scratch = std::max(pass.scratch, branching.scratch);
  }
  // A GPU's Gated DeltaNet pads each sequence to whole chunks. A row's last token takes no room.
  if (const Index sequences =
          std::min(needs.step_sequences, tokens / std::max<Index>(needs.shortest_sequence - 1, 1));
      needs.on_gpu && sequences > 1) {
    const PassMemory many =
        decoder_.measure(batch_of_many(tokens, sequences, settings_),
                         {.checkpointed_blocks = checkpointed, .weights = weights_});
    pass.workspace = std::max(pass.workspace, many.workspace);
  }
  if (needs.longest_eval_sequence > tokens) {
    const PassMemory eval = decoder_.measure_score(
        batch_of(needs.longest_eval_sequence, {.adapter = settings_.adapter}));
    pass.scratch = std::max(pass.scratch, eval.scratch);
  }
  return {micro_batch_tokens, checkpointed, pass,
          (needs.on_gpu ? 0 : kProgramBytes) + needs.fixed_bytes +
              needs.micro_batches_in_flight * pass.total() + workspace_bytes(spec_, tokens)};
}

MemoryPlan MemoryPlanner::best(const MemoryNeeds& needs) const {
  int checkpointed = needs.checkpointing == Checkpointing::Auto ? needs.min_checkpointed_blocks : 0;
  if (needs.checkpointing == Checkpointing::On) checkpointed = needs.blocks;
  MemoryPlan plan =
      measure(needs, needs.micro_batch_tokens.value_or(needs.preferred_tokens), checkpointed);
  std::vector<MemoryPlan> larger;
  const auto shrink_micro_batches_to = [&](Index floor) {
    while (plan.total_bytes > needs.limit && !needs.micro_batch_tokens &&
           plan.micro_batch_tokens > std::max(floor, needs.longest_sequence)) {
      if (needs.shared_tokens > 0) larger.push_back(plan);
      const Index halved = (plan.micro_batch_tokens + needs.shared_tokens) / 2;
      plan = measure(needs, std::max(halved, needs.longest_sequence), plan.checkpointed_blocks);
    }
  };
  const auto checkpointing = [&](MemoryPlan own) {
    while (own.total_bytes > needs.limit && needs.checkpointing == Checkpointing::Auto &&
           own.checkpointed_blocks < needs.blocks) {
      own = measure(needs, own.micro_batch_tokens, own.checkpointed_blocks + 1);
    }
    return own;
  };
  shrink_micro_batches_to(kSmallestEfficientTokens * micro_batch_size_factor(spec_));
  plan = checkpointing(plan);
  for (const MemoryPlan& tried : larger) {
    const MemoryPlan other = checkpointing(tried);
    if (other.total_bytes <= needs.limit && cost_of(other, needs) < cost_of(plan, needs))
      plan = other;
  }
  shrink_micro_batches_to(1);
  return plan;
}

// Flags under which the run would fit, or nothing.
std::string MemoryPlanner::remedy(MemoryNeeds needs) const {
  std::string flags;
  if (needs.micro_batch_tokens) {
    needs.micro_batch_tokens.reset();
    flags += " " + option("micro-tokens", "auto");
    if (fits(needs)) return flags;
  }
  if (needs.checkpointing == Checkpointing::Off) {
    flags += " " + option("checkpointing", "on");
    needs.checkpointing = Checkpointing::On;
    if (fits(needs)) return flags;
  }
  needs.checkpointing = Checkpointing::On;
  Index fitting = 0;
  Index too_long = std::max(needs.longest_sequence, needs.longest_eval_sequence);
  while (too_long - fitting > 1) {
    MemoryNeeds shorter = needs;
    const Index length = (fitting + too_long) / 2;
    shorter.longest_sequence = std::min(length, needs.longest_sequence);
    shorter.shared_tokens = std::min(length, needs.shared_tokens);
    shorter.longest_eval_sequence = std::min(length, needs.longest_eval_sequence);
    (fits(shorter) ? fitting : too_long) = length;
  }
  return fitting < 2 ? "" : format_message("{} @max-length={}", flags, fitting);
}

MemoryPlan MemoryPlanner::fitting(const MemoryNeeds& needs) const {
  const MemoryPlan plan = best(needs);
  if (plan.total_bytes <= needs.limit) return plan;

  std::string ways =
      format_message("It would fit in @memory-limit={}MB", ceil_div(plan.total_bytes, 1'000'000));
  if (const std::string flags = remedy(needs); !flags.empty()) {
    ways += ", or in this much with" + flags;
  } else {
    ways += spell_options(
        needs.full_tuning ? "; @method=lora needs far less"
                          : "; @quantize=q4_k, a quantised GGUF file or a lower @rank needs less");
  }
  if (needs.on_gpu) {
    ways += spell_options(needs.offloaded_bytes > 0
                              ? ". Or use @device=cpu"
                              : ". Or use @offload-to-cpu, more @ranks, or @device=cpu");
  }
  fail_input(
      "this run needs {} of {}memory, of which {} for weights and optimizer state and {} for "
      "activations, but has {}. {}",
      format_bytes_rounded_up(plan.total_bytes), needs.on_gpu ? "the GPU's " : "",
      format_bytes(needs.fixed_bytes),
      format_bytes(needs.micro_batches_in_flight * plan.pass.total()), format_bytes(needs.limit),
      ways);
}

}  // namespace graft
