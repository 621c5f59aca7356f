#include "backend/selection.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "backend/cpu/groups.h"

namespace graft::cpu {
namespace {

// A score above the complement of its group's index. Scores are never negative or NaN, so these
// sort as the scores do, with the earlier group ahead in a tie.
using Candidate = std::uint64_t;

Candidate candidate(float score, Index index) {
  return Candidate{std::bit_cast<std::uint32_t>(score)} << 32 | ~static_cast<std::uint32_t>(index);
}

Index index_of(Candidate candidate) { return ~static_cast<std::uint32_t>(candidate); }

class CpuSelection final : public SelectionOperations {
 public:
  explicit CpuSelection(const Device& device) : workers_(device.workers) {}

  void run(const PoolKeys& op) override {
    workers_.reserve_own(storage_bytes(DType::F32, 2 * op.grouped.keys.cols));
    each_token(op.grouped, [&](const Span& span, Index /*row*/, Index seen, std::byte* own) {
      if (seen % op.grouped.group == 0) pool(op, span, seen - op.grouped.group, own);
    });
  }

  void run(const SelectGroups& op) override {
    workers_.reserve_own(op.words.cols * SelectGroups::kWordBits * Index{sizeof(Candidate)});
    each_token(op.grouped, [&](const Span& span, Index row, Index seen, std::byte* own) {
      select(op, span, row, seen, reinterpret_cast<Candidate*>(own));
    });
  }

 private:
  // `body` also gets how many tokens of the sequence there are up to and with this one.
  template <class Body>
  void each_token(const GroupedKeys& grouped, const Body& body) {
    workers_.pool.run(grouped.tokens(), [&](Index row, int worker) {
      const Span& span = *(std::ranges::upper_bound(grouped.spans, row, {}, &Span::begin) - 1);
      body(span, row, span.past + row - span.begin + 1, workers_.own(worker));
    });
  }

  void pool(const PoolKeys& op, const Span& span, Index first, std::byte* own) const {
    const auto& [keys, spans, group] = op.grouped;
    const Matrix key = Matrix::dense(own, DType::F32, 1, keys.cols);
    for (Index i = 0; i < group; ++i) {
      rows_.blend(row_of(keys, span.key_row(first + i)), 1 / static_cast<float>(group),
                  row_of(key, 0), i > 0 ? 1 : 0, keys.cols);
    }
    rows_.norm(
        {.x = key, .weight = op.weight, .epsilon = op.epsilon, .y = key, .offset = op.offset}, 0);
    const Index pairs = std::ssize(op.frequencies);
    const Matrix table = Matrix::dense(key.at(1), DType::F32, 1, 2 * pairs);
    for (Index i = 0; i < pairs; ++i) {
      const float angle = static_cast<float>(first) * op.frequencies[i];
      table.floats()[i] = std::cos(angle);
      table.floats()[pairs + i] = std::sin(angle);
    }
    rows_.rope({.x = key, .table = table, .head_size = keys.cols, .magnitude = op.magnitude}, 0);
    rows_.blend(row_of(key, 0), 1, row_of(keys, op.grouped.group_row(span, first / group)), 0,
                keys.cols);
  }

  float score(const SelectGroups& op, Index row, Index key_row) const {
    const Matrix& keys = op.grouped.keys;
    float sum = 0;
    for (Index head = 0; head < op.queries.cols; head += keys.cols) {
      const float product =
          rows_.dot(row_of(op.queries, row, head), row_of(keys, key_row), keys.cols);
      sum += std::max(0.0F, product);
    }
    return sum;
  }

  void select(const SelectGroups& op, const Span& span, Index row, Index seen,
              Candidate* candidates) const {
    std::uint32_t* words = op.words_of(row);
    std::fill_n(words, op.words.cols, 0);
    const auto open = [words](Index index) {
      words[index / SelectGroups::kWordBits] |= 1U << index % SelectGroups::kWordBits;
    };
    const Index whole = seen / op.grouped.group;
    if (seen % op.grouped.group != 0) open(whole);
    if (whole <= op.budget) {
      for (Index index = 0; index < whole; ++index) open(index);
      return;
    }
    for (Index index = 0; index < whole; ++index) {
      candidates[index] = candidate(score(op, row, op.grouped.group_row(span, index)), index);
    }
    std::nth_element(candidates, candidates + op.budget, candidates + whole, std::greater());
    for (Index i = 0; i < op.budget; ++i) open(index_of(candidates[i]));
  }

  Workers& workers_;
  const RowKernels& rows_ = workers_.kernels.row;
};

}  // namespace

std::shared_ptr<SelectionOperations> make_selection(const Device& device) {
  return std::make_shared<CpuSelection>(device);
}

}  // namespace graft::cpu
