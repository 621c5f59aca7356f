#include "backend/selection.h"

#include <algorithm>

#include "backend/shapes.h"
#include "platform/arithmetic.h"
#include "platform/error.h"

namespace graft {
namespace {

void check(const GroupedKeys& grouped, DType compute) {
  const Matrix& keys = grouped.keys;
  ensure(shapes::is(keys, compute) && grouped.group > 0, "groups of keys in the compute type");
  Index next = 0;
  for (const Span& span : grouped.spans) {
    ensure(span.begin == next && span.length >= 0 && span.past >= 0,
           "each span to begin where the last one ended");
    next += span.length;
    if (span.pages.empty()) {
      ensure(span.past == 0 && next <= keys.rows, "a key for each token without a KV cache");
      continue;
    }
    const Index needed = ceil_div(span.past + span.length, kPageTokens);
    const auto in_cache = [&](Index page) { return page >= 0 && page < keys.rows / kPageTokens; };
    ensure(
        std::ssize(span.pages) >= needed && std::ranges::all_of(span.pages.first(needed), in_cache),
        "a page of the KV cache for each of a span's positions");
  }
}

}  // namespace

void check(const PoolKeys& op, DType compute) {
  check(op.grouped, compute);
  const Index size = op.grouped.keys.cols;
  ensure(shapes::is_vector(op.weight, size) && op.epsilon >= 0, "a norm as wide as a group's key");
  ensure(2 * std::ssize(op.frequencies) <= size, "the columns that rotate to lie in a group's key");
}

void check(const SelectGroups& op, DType compute) {
  check(op.grouped, compute);
  const Index tokens = op.grouped.tokens();
  ensure(shapes::is(op.queries, compute) && op.queries.rows == tokens &&
             shapes::divides(op.grouped.keys.cols, op.queries.cols),
         "whole heads of queries for each token, in the compute type");
  ensure(op.budget > 0, "a budget of at least one group");
  ensure(shapes::is(op.words, DType::F32) && op.words.rows == tokens &&
             op.words.row_stride == op.words.cols,
         "a dense row of words for each query");
  const Index positions = op.words.cols * SelectGroups::kWordBits * op.grouped.group;
  for (const Span& span : op.grouped.spans) {
    ensure(span.past + span.length <= positions, "a bit for each group of keys");
  }
}

}  // namespace graft
