#include "ops/expert_exchange.h"

#include "ops/experts.h"

namespace graft {
namespace {

Matrix as_words(Integers integers) {
  return Matrix::dense(integers.data(), DType::F32, 1, std::ssize(integers));
}

std::span<float> as_floats(std::span<std::int32_t> integers) {
  return {reinterpret_cast<float*>(integers.data()), integers.size()};
}

void exchange_rows(Pass& pass, const Matrix& from, std::span<const Range> sent, const Matrix& to,
                   std::span<const Range> received) {
  const RankGroup& group = pass.peers->experts;
  const Index row_bytes = float_bytes(from.type, from.cols);
  pass.peers->traffic.experts += (to.rows - received[group.rank].count) * row_bytes;
  if (!pass.computes()) return;
  group.device->wait(group.device->all_to_all(from.data, sent, to.data, received, row_bytes));
}

// Sends each row of the dispatch its token's row of `tokens`.
void send_rows(Pass& pass, const ExpertRows& rows, const ExpertExchange& exchange,
               const Matrix& tokens, bool weighted, const Matrix& to) {
  const ArenaScope temporaries(pass.scratch);
  const Matrix sorted = pass.scratch.take(pass.compute, std::ssize(rows.tokens), tokens.cols);
  std::vector<std::int32_t>& sources = pass.peers->integers;
  sources.resize(rows.tokens.size());
  pass.download(as_words(rows.tokens), as_floats(sources));
  pass.run(Copy{.from = tokens,
                .to = sorted,
                .from_rows = sources,
                .row_scales = weighted ? rows.weights : Matrix{}});
  exchange_rows(pass, sorted, exchange.sent, to, exchange.arrived);
}

void assume_even_load(const RankGroup& group, const ExpertRows& rows, ExpertExchange& exchange) {
  const auto load_of = [&](int rank) {
    return ceil_div(std::ssize(rows.tokens) * even_part(rows.experts(), group.size, rank).count,
                    rows.experts());
  };
  for (int rank = 0; rank < group.size; ++rank) {
    exchange.sent[rank] = {0, load_of(rank)};
    exchange.arrived[rank] = {rank * load_of(group.rank), load_of(group.rank)};
  }
}

// Tells each rank how many rows its experts get. Gives the expert, counted among this rank's, of
// each row that will come.
std::span<std::int32_t> exchange_loads(Pass& pass, const ExpertRows& rows,
                                       ExpertExchange& exchange) {
  Peers& peers = *pass.peers;
  const RankGroup& group = peers.experts;
  const Index own = even_part(rows.experts(), group.size, group.rank).count;
  // This rank's starts, then the run of them that each rank sends, then the result.
  std::vector<std::int32_t>& host = peers.integers;
  const Index theirs = std::ssize(rows.starts);
  const Index result = theirs + group.size * (own + 1);
  host.resize(result);
  pass.download(as_words(rows.starts), as_floats(std::span(host).first(theirs)));
  peers.ranges.resize(2 * static_cast<std::size_t>(group.size));
  for (int rank = 0; rank < group.size; ++rank) {
    const Range experts = even_part(rows.experts(), group.size, rank);
    exchange.sent[rank] = {host[experts.first], host[experts.end()] - host[experts.first]};
    peers.ranges[rank] = {experts.first, experts.count + 1};
    peers.ranges[group.size + rank] = {theirs + rank * (own + 1), own + 1};
  }
  auto* bytes = reinterpret_cast<std::byte*>(host.data());
  group.comm->wait(group.comm->all_to_all(bytes, std::span(peers.ranges).first(group.size), bytes,
                                          std::span(peers.ranges).last(group.size),
                                          sizeof(std::int32_t)));
  for (int rank = 0; rank < group.size; ++rank) {
    const Index first = std::ssize(host) - result;
    for (std::int32_t expert = 0; expert < own; ++expert) {
      const Index start = theirs + rank * (own + 1) + expert;
      host.insert(host.end(), host[start + 1] - host[start], expert);
    }
    exchange.arrived[rank] = {first, std::ssize(host) - result - first};
  }
  return std::span(host).subspan(result);
}

}  // namespace

ExpertExchange send_to_experts(Pass& pass, const Experts& op, bool keeps_inputs) {
  const RankGroup& group = pass.peers->experts;
  ExpertExchange exchange{.own = {.gate = op.gate},
                          .sent = pass.tape.keep_array<Range>(group.size),
                          .arrived = pass.tape.keep_array<Range>(group.size)};
  std::span<std::int32_t> experts_of_rows;
  if (pass.computes()) {
    experts_of_rows = exchange_loads(pass, op.rows, exchange);
  } else {
    assume_even_load(group, op.rows, exchange);
  }
  const Index count = exchange.rows();
  if (count > 0) {
    const Matrix ones = pass.scratch.take(DType::F32, count, 1);
    const Integers choices = take_integers(pass, count);
    pass.run(Fill{ones, 1});
    pass.upload(as_floats(experts_of_rows), as_words(choices));
    exchange.own.rows =
        dispatch(pass, choices, ones, even_part(op.rows.experts(), group.size, group.rank).count);
  }
  exchange.own.x = (keeps_inputs ? pass.saved : pass.scratch).take(pass.compute, count, op.x.cols);
  send_rows(pass, op.rows, exchange, op.x, op.weights_input, exchange.own.x);
  return exchange;
}

Matrix send_output_gradients(Pass& pass, const Experts& op, const ExpertExchange& exchange,
                             const Matrix& dy) {
  const Matrix arrived = pass.scratch.take(pass.compute, exchange.rows(), dy.cols);
  send_rows(pass, op.rows, exchange, dy, !op.weights_input, arrived);
  return arrived;
}

void return_from_experts(Pass& pass, const ExpertExchange& exchange, const Matrix& results,
                         const Matrix& to) {
  const ArenaScope temporaries(pass.scratch);
  const Matrix as_they_came = pass.scratch.take(pass.compute, exchange.rows(), to.cols);
  if (exchange.rows() > 0) pass.run(Combine{results, exchange.own.rows.places, {}, as_they_came});
  exchange_rows(pass, as_they_came, exchange.arrived, to, exchange.sent);
}

}  // namespace graft
