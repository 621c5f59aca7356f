#include "backend/selection.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backend/reference/loops.h"

namespace graft::reference {
namespace {

void pool(const PoolKeys& op, const Span& span, Index index) {
  const auto& [keys, spans, group] = op.grouped;
  std::vector<double> key(keys.cols);
  double squares = 0;
  for (Index col = 0; col < keys.cols; ++col) {
    for (Index position = index * group; position < (index + 1) * group; ++position) {
      key[col] += get(keys, span.key_row(position), col) / static_cast<double>(group);
    }
    squares += key[col] * key[col];
  }
  const double deviation = std::sqrt(squares / static_cast<double>(keys.cols) + op.epsilon);
  for (Index col = 0; col < keys.cols; ++col) {
    key[col] *= (op.offset + get(op.weight, 0, col)) / deviation;
  }
  const std::size_t pairs = op.frequencies.size();
  for (std::size_t i = 0; i < pairs; ++i) {
    const double angle = static_cast<float>(index * group) * op.frequencies[i];
    const double first = op.magnitude * key[i];
    const double second = op.magnitude * key[pairs + i];
    key[i] = first * std::cos(angle) - second * std::sin(angle);
    key[pairs + i] = second * std::cos(angle) + first * std::sin(angle);
  }
  for (Index col = 0; col < keys.cols; ++col) {
    set(keys, op.grouped.group_row(span, index), col, key[col]);
  }
}

double score(const SelectGroups& op, Index row, Index key_row) {
  const Matrix& keys = op.grouped.keys;
  double sum = 0;
  for (Index head = 0; head < op.queries.cols; head += keys.cols) {
    double product = 0;
    for (Index i = 0; i < keys.cols; ++i) {
      product += get(op.queries, row, head + i) * get(keys, key_row, i);
    }
    sum += std::max(0.0, product);
  }
  return sum;
}

void select(const SelectGroups& op, const Span& span, Index row) {
  const Index seen = span.past + row - span.begin + 1;
  const Index whole = seen / op.grouped.group;
  std::vector<double> scores(whole);
  for (Index i = 0; i < whole; ++i) scores[i] = score(op, row, op.grouped.group_row(span, i));
  std::vector<Index> open(whole);
  std::iota(open.begin(), open.end(), 0);
  std::ranges::stable_sort(open, std::greater(), [&](Index index) { return scores[index]; });
  open.resize(std::min(whole, op.budget));
  if (seen % op.grouped.group != 0) open.push_back(whole);
  std::uint32_t* words = op.words_of(row);
  std::fill_n(words, op.words.cols, 0);
  for (const Index index : open) {
    words[index / SelectGroups::kWordBits] |= 1U << index % SelectGroups::kWordBits;
  }
}

class SelectionLoops final : public SelectionOperations {
 public:
  void run(const PoolKeys& op) override {
    const Index group = op.grouped.group;
    for (const Span& span : op.grouped.spans) {
      for (Index index = span.past / group; index < (span.past + span.length) / group; ++index) {
        pool(op, span, index);
      }
    }
  }

  void run(const SelectGroups& op) override {
    for (const Span& span : op.grouped.spans) {
      for (Index row = span.begin; row < span.begin + span.length; ++row) select(op, span, row);
    }
  }
};

}  // namespace

std::shared_ptr<SelectionOperations> make_selection(DType /*compute*/) {
  return std::make_shared<SelectionLoops>();
}

}  // namespace graft::reference
