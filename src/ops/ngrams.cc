#include "ops/ngrams.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "ops/lora.h"

namespace graft {
namespace {

// Gathers look-ups, each a row of the table and the row of the result that it fills, and hands them
// on a batch at a time, since a pass has no memory on the host.
template <class Visit>
class LookUps {
 public:
  explicit LookUps(const Visit& visit) : visit_(visit) {}

  void add(std::int64_t id, Index row) {
    pairs_[count_++] = {static_cast<std::int32_t>(id), static_cast<std::int32_t>(row)};
    if (count_ == kSize) flush();
  }

  void flush() {
    std::sort(pairs_.begin(), pairs_.begin() + count_);
    std::array<std::int32_t, kSize> ids;
    std::array<std::int32_t, kSize> rows;
    for (std::size_t i = 0; i < count_; ++i) std::tie(ids[i], rows[i]) = pairs_[i];
    if (count_ > 0) visit_(std::span(ids).first(count_), Indices(rows).first(count_));
    count_ = 0;
  }

 private:
  static constexpr std::size_t kSize = 4096;

  const Visit& visit_;
  std::array<std::pair<std::int32_t, std::int32_t>, kSize> pairs_;
  std::size_t count_ = 0;
};

// Calls `visit(ids, rows)` with ascending ids, which it may change, until all look-ups are done.
// Hash h of token t has row t * hashes + h. Only sequences whose rows lie `within` count.
template <class Visit>
void for_look_ups(const Batch& batch, const NgramHashes& hashes, Range within, const Visit& visit) {
  const Index length = std::ssize(hashes.multipliers);
  const Index count = std::ssize(hashes.sizes);
  const Index heads = count / (length - 1);
  LookUps look_ups(visit);
  for (std::size_t i = 0; i < batch.spans.size(); ++i) {
    const Span& span = batch.spans[i];
    if (!within.contains(span.begin * count)) continue;
    const auto token_at = [&](Index position) {
      if (position < 0) return hashes.end_token;
      if (batch.has_branches()) return batch.tokens[batch.sequence_rows[span.key_row(position)]];
      return position < span.past ? batch.earlier_tokens[i][position]
                                  : batch.tokens[span.begin + position - span.past];
    };
    for (Index row = span.begin; row < span.begin + span.length; ++row) {
      const Index position = span.past + row - span.begin;
      const auto term = [&](Index token, Index age) {
        return static_cast<std::uint64_t>(token) *
               static_cast<std::uint64_t>(hashes.multipliers[age]);
      };
      std::uint64_t mixed = term(token_at(position), 0);
      bool ended = false;
      for (Index age = 1; age < length; ++age) {
        ended = ended || token_at(position - age) == hashes.end_token;
        mixed ^= term(ended ? hashes.end_token : token_at(position - age), age);
        for (Index hash = (age - 1) * heads; hash < age * heads; ++hash) {
          // PyTorch's remainder of a signed number is never negative.
          const std::int64_t rest = static_cast<std::int64_t>(mixed) % hashes.sizes[hash];
          look_ups.add(hashes.offsets[hash] + (rest < 0 ? rest + hashes.sizes[hash] : rest),
                       row * count + hash);
        }
      }
    }
  }
  look_ups.flush();
}

// Calls `visit(part, ids, rows)` for each part that holds some of the ascending `ids`, which become
// those within their part. A part is [its ids, width].
template <class Visit>
void for_parts(const Module& table, std::span<std::int32_t> ids, Indices rows, const Visit& visit) {
  Index first = 0;
  for (const Parameter& part : table.weights()) {
    const Index end = first + part.value.cols;
    const std::size_t count = std::ranges::lower_bound(ids, end) - ids.begin();
    for (std::int32_t& id : ids.first(count)) id -= static_cast<std::int32_t>(first);
    if (count > 0) visit(part.transposed(), ids.first(count), rows.first(count));
    ids = ids.subspan(count);
    rows = rows.subspan(count);
    first = end;
  }
  ensure(ids.empty(), "each hash to pick a row of the table");
}

Matrix with_width(const Matrix& dense, Index width) {
  return Matrix::dense(dense.data, dense.type, dense.size() / width, width);
}

void backward(Pass& pass, const Module& table, const NgramHashes& hashes, const LoraUpdate& lora,
              const Matrix& dy) {
  const ArenaScope temporaries(pass.scratch);
  const auto add = [&](const Matrix& from, const Parameter& to, Indices ids, Indices rows) {
    if (!to.trains()) return;
    pass.run(Copy{
        .from = from, .to = to.gradient, .from_rows = rows, .to_rows = ids, .accumulate = true});
  };
  const Matrix du = lora ? lora.backward_looked_up(pass, dy, 1) : Matrix{};
  lora.for_each([&](const LoraUpdate::Part& part) {
    for_look_ups(pass.batch, hashes, part.range, [&](Indices ids, Indices rows) {
      add(du.col_range(0, part.lora.rank()), part.lora.a.transposed(), ids, rows);
    });
  });
  for_look_ups(
      pass.batch, hashes, {0, dy.rows}, [&](std::span<std::int32_t> all_ids, Indices all_rows) {
        for_parts(table, all_ids, all_rows, [&](const Parameter& part, Indices ids, Indices rows) {
          add(dy, part, ids, rows);
        });
      });
}

}  // namespace

Value embed_ngrams(Pass& pass, const Module& table, const NgramHashes& hashes) {
  const Index width = table.weights().front().value.rows;
  const Index each = std::ssize(hashes.sizes);
  const Value y =
      pass.value(pass.take(pass.compute, pass.batch.size(), each * width), pass.trains(table));
  const Matrix out = with_width(y.data, width);
  const LoraUpdate lora(pass, table, pass.batch.size(), each);
  const Matrix sum = lora ? pass.scratch.take(DType::F32, out.rows, width) : out;
  const auto read = [&](const Parameter& from, const Matrix& to, Indices ids, Indices rows) {
    pass.run(Copy{.from = from.value, .to = to, .from_rows = ids, .to_rows = rows});
  };
  for_look_ups(
      pass.batch, hashes, {0, out.rows}, [&](std::span<std::int32_t> all_ids, Indices all_rows) {
        for_parts(table, all_ids, all_rows, [&](const Parameter& part, Indices ids, Indices rows) {
          read(part, sum, ids, rows);
        });
      });
  lora.for_each([&](const LoraUpdate::Part& part) {
    for_look_ups(pass.batch, hashes, part.range, [&](Indices ids, Indices rows) {
      read(part.lora.a.transposed(), lora.u().col_range(0, part.lora.rank()), ids, rows);
    });
  });
  lora.add_looked_up(pass, sum, 1);
  if (lora) pass.run(Copy{.from = sum, .to = out});
  if (y.gradient == nullptr) return y;
  pass.tape.record([&table, hashes, lora, y, width](Pass& back) {
    backward(back, table, hashes, lora, with_width(y.gradient->matrix, width));
  });
  return y;
}

}  // namespace graft
