#include "backend/profile.h"

#include <algorithm>
#include <cctype>

#include "backend/experts.h"

namespace graft {
namespace {

// GEMMs with a side this short are bound by memory, not by arithmetic. LoRA's are.
constexpr Index kThin = 64;

// The pairs of a query and a key that it sees, over all heads.
double visible_pairs(const Attention& op) {
  Index pairs = 0;
  for (const Span& span : op.spans) {
    for (Index position = span.past; position < span.key_count(); ++position) {
      const Index keys = (op.chunk > 0 ? position % op.chunk : position) + 1;
      pairs += op.window > 0 ? std::min(keys, op.window) : keys;
    }
  }
  return static_cast<double>(pairs * op.heads());
}

// `passes` is 1 forward, and 2 backward, where a trained weight is in one more GEMM.
Work expert_work(const Experts& op, int passes) {
  Index values = 0;
  for (const ExpertLayer* layer : {&op.gate_up, &op.down}) {
    const Index outputs = layer->outputs(op.rows.experts());
    values += (layer->parts.front().trains() ? passes : 1) * layer->inputs() * outputs;
    values += passes * layer->rank() * (layer->inputs() + outputs);
  }
  return {2 * static_cast<double>(values * std::ssize(op.rows.tokens)), {}, op.down.low_precision};
}

}  // namespace

Work work_of(const Matmul& op) {
  Work work{.kind = "thin"};
  for (const Gemm& gemm : op.gemms) {
    for (const Term& term : gemm.terms()) {
      work.flops += 2 * static_cast<double>(gemm.out.size() * term.a.cols);
      if (std::min({term.a.rows, term.a.cols, term.b.cols}) > kThin) work.kind = {};
    }
    work.low_precision |= gemm.has_bytes();
  }
  return work;
}

Work work_of(const Attention& op) {
  return {2 * visible_pairs(op) * static_cast<double>(op.head_size + op.value_size())};
}

Work work_of(const AttentionBackward& op) { return {2 * work_of(op.forward).flops}; }
Work work_of(const Experts& op) { return expert_work(op, 1); }
Work work_of(const ExpertsBackward& op) { return expert_work(op.forward, 2); }

std::string Profile::Entry::name() const {
  // GCC's and Clang's signatures both end in "Op = graft::AttentionBackward]".
  std::string_view type = signature;
  type = type.substr(type.find_last_of(": ") + 1);
  std::string words;
  for (const unsigned char letter : type.substr(0, type.find(']'))) {
    if (std::isupper(letter) != 0 && !words.empty()) words += ' ';
    words += static_cast<char>(std::tolower(letter));
  }
  return work.kind.empty() ? words : words.append(", ").append(work.kind);
}

void Profile::add(const char* signature, Work work, std::chrono::duration<double> time) {
  if (work.low_precision) work.kind = low_precision_name_;
  auto entry = std::ranges::find_if(entries_, [&](const Entry& other) {
    return other.work.kind == work.kind && std::string_view(other.signature) == signature;
  });
  if (entry == entries_.end()) {
    entry = entries_.insert(entry, {signature, {0, work.kind, work.low_precision}});
  }
  entry->work.flops += work.flops;
  entry->seconds += time.count();
  ++entry->calls;
}

}  // namespace graft
