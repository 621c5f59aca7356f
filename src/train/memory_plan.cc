#include "train/memory_plan.h"

#include <algorithm>

#include "base/units.h"

namespace graft {
namespace {

// Below this, smaller passes cost more time than recomputing does.
constexpr Index kSmallestEfficientTokens = 128;
// The program, the tokenizer and the threads' own buffers.
constexpr Index kProgramBytes = 64'000'000;

class Planner {
 public:
  Planner(const ModelSpec& spec, Decoder& decoder, float dropout)
      : spec_(spec), decoder_(decoder), dropout_(dropout) {}

  // The fastest plan that fits or, if none does, the smallest.
  MemoryPlan best(const MemoryNeeds& needs) const {
    const int blocks = static_cast<int>(spec_.blocks.size());
    int recomputed = needs.checkpointing == Checkpointing::Auto ? needs.least_recomputed : 0;
    if (needs.checkpointing == Checkpointing::On) recomputed = blocks;
    MemoryPlan plan =
        measure(needs, needs.micro_tokens.value_or(needs.preferred_tokens), recomputed);
    const auto shrink_passes_to = [&](Index floor) {
      while (plan.total_bytes > needs.limit && !needs.micro_tokens &&
             plan.micro_tokens > std::max(floor, needs.longest_sequence)) {
        plan = measure(needs, std::max(plan.micro_tokens / 2, needs.longest_sequence),
                       plan.recomputed_blocks);
      }
    };
    shrink_passes_to(kSmallestEfficientTokens);
    while (plan.total_bytes > needs.limit && needs.checkpointing == Checkpointing::Auto &&
           plan.recomputed_blocks < blocks) {
      plan = measure(needs, plan.micro_tokens, plan.recomputed_blocks + 1);
    }
    shrink_passes_to(1);
    return plan;
  }

  bool fits(const MemoryNeeds& needs) const { return best(needs).total_bytes <= needs.limit; }

  // Flags under which the run would fit, or nothing.
  std::string remedy(MemoryNeeds needs) const {
    std::string flags;
    if (needs.micro_tokens) {
      needs.micro_tokens.reset();
      flags += " --micro-tokens auto";
      if (fits(needs)) return flags;
    }
    if (needs.checkpointing == Checkpointing::Off) {
      flags += " --checkpointing on";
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
      shorter.longest_eval_sequence = std::min(length, needs.longest_eval_sequence);
      (fits(shorter) ? fitting : too_long) = length;
    }
    return fitting < 2 ? "" : fmt::format("{} --max-length {}", flags, fitting);
  }

 private:
  Batch batch_of(Index tokens, float dropout) const {
    const std::vector<TokenId> sequence(tokens + 1);
    Batch batch;
    batch.dropout = dropout;
    batch.add_labelled(sequence, sequence);
    return batch;
  }

  // An upper bound on the backend's buffers: a transposed gradient, or attention's partial sums.
  Index workspace_bytes(Index tokens) const {
    Index width = 0;
    for (const BlockSpec& block : spec_.blocks) {
      const auto& mixer = std::get<AttentionSpec>(block.mixer);
      width = std::max({width, 2 * (16 + mixer.key_heads) * mixer.head_size,
                        2 * std::get<DenseFeedForwardSpec>(block.feed_forward).width});
    }
    return storage_bytes(DType::F32, tokens * width);
  }

  MemoryPlan measure(const MemoryNeeds& needs, Index micro_tokens, int recomputed) const {
    const Index tokens =
        std::max(std::min(micro_tokens, needs.step_tokens), needs.longest_sequence);
    PassMemory pass = decoder_.measure(batch_of(tokens, dropout_), {1, recomputed});
    if (needs.longest_eval_sequence > tokens) {
      const PassMemory eval = decoder_.measure_score(batch_of(needs.longest_eval_sequence, 0));
      pass.scratch = std::max(pass.scratch, eval.scratch);
    }
    return {micro_tokens, recomputed, pass,
            kProgramBytes + needs.fixed_bytes + pass.total() + workspace_bytes(tokens)};
  }

  const ModelSpec& spec_;
  Decoder& decoder_;
  float dropout_;
};

}  // namespace

MemoryPlan plan_memory(const ModelSpec& spec, Decoder& decoder, float dropout,
                       const MemoryNeeds& needs) {
  const Planner planner(spec, decoder, dropout);
  const MemoryPlan plan = planner.best(needs);
  if (plan.total_bytes <= needs.limit) return plan;

  std::string ways =
      fmt::format("It would fit in --memory-limit {}MB", ceil_div(plan.total_bytes, 1'000'000));
  if (const std::string flags = planner.remedy(needs); !flags.empty()) {
    ways += ", or in this much with" + flags;
  } else {
    ways += needs.full_tuning ? "; --method lora needs far less"
                              : "; a lower --rank or a smaller model needs less";
  }
  fail_input(
      "this run needs {} of memory, of which {} for weights and optimizer state and {} for "
      "activations, but has {}. {}",
      format_bytes_rounded_up(plan.total_bytes), format_bytes(needs.fixed_bytes),
      format_bytes(plan.pass.total()), format_bytes(needs.limit), ways);
}

}  // namespace graft
