#include "train/publishing.h"

#include <cstring>

#include "chat/usage/token_claims.h"
#include "model/adapter_order.h"
#include "train/checkpoints/tensor_pieces.h"
#include "train/options.h"

namespace graft {

Publishing::Publishing(const TrainOptions& options, World& world, const TrainedTensors& tensors,
                       const ParameterGroup& parameters, ResultDetails details, Reporter& reporter)
    : options_(options),
      world_(world),
      tensors_(tensors),
      parameters_(parameters),
      details_(std::move(details)) {
  gather_places();
  world_.on_leader([&] {
    token_claims_ = token_claims(details_.usage.tokenizer);
    PublishOptions named = options.publish;
    named.name = published_name(options);
    publisher_.emplace(named, reporter);
  });
}

void Publishing::gather_places() {
  Json own = Json::array();
  for (const TensorPiece& piece : parameters_.pieces()) {
    if (piece.owned) own.push_back({describe_piece(piece), piece.values.count});
  }
  Index end = 0;
  for (const std::string& text : gather_texts(world_.group(), dump_json(own))) {
    const Index first = end;
    for (const Json& entry : parse_json(text, "a rank's pieces")) {
      const Range values{end, entry.at(1)};
      if (world_.leads()) places_[entry.at(0).at("tensor")].push_back({entry.at(0), values});
      end = values.end();
    }
    shares_.push_back({first, end - first});
  }
}

// Whole on the first rank.
Buffer Publishing::take_snapshot() const {
  const RankGroup& all = world_.group();
  const Index count = world_.leads() ? shares_.back().end() : shares_[all.rank].count;
  Buffer snapshot = snapshots_.take(float_bytes(DType::F32, count));
  const auto bytes_of = [](const Buffer& buffer, Range values) {
    return std::span(buffer.get() + float_bytes(DType::F32, values.first),
                     float_bytes(DType::F32, values.count));
  };
  std::vector<Ticket> tickets;
  for (int rank = 1; world_.leads() && rank < all.size; ++rank) {
    if (shares_[rank].count == 0) continue;
    tickets.push_back(all.comm->receive(bytes_of(snapshot, shares_[rank]), rank));
  }
  const Buffer shard = parameters_.view(kValues);
  std::byte* next = snapshot.get();
  for (const TensorPiece& piece : parameters_.pieces()) {
    if (!piece.owned) continue;
    next = std::ranges::copy(bytes_of(shard, {piece.shard_offset, piece.values.count}), next).out;
  }
  if (!world_.leads() && count > 0) {
    tickets.push_back(all.comm->send(bytes_of(snapshot, {0, count}), 0));
  }
  for (const Ticket ticket : tickets) all.comm->wait(ticket);
  return snapshot;
}

fabric::AdapterImage Publishing::pack(const Buffer& snapshot) const {
  const auto* values = reinterpret_cast<const float*>(snapshot.get());
  std::deque<std::vector<PlacedPiece>> all_pieces;
  const TensorSource source = [&](const TrainedTensor& tensor) {
    std::vector<PlacedPiece>& pieces = all_pieces.emplace_back();
    for (const auto& [description, range] : places_.at(tensor.name)) {
      pieces.emplace_back(
          description,
          StoredTensor::of({values + range.first, values + range.end()}, {range.count}));
    }
    return join_pieces(tensor, pieces, "the snapshot");
  };
  const AdapterData adapter = adapter_in_model_order(tensors_.as_adapter(source), details_.base);
  PeftContents contents = peft_contents(adapter, details_.base, details_.base_name);
  return fabric::AdapterImage::pack({std::move(contents.config), details_.usage.templates,
                                     details_.usage.record.text(), token_claims_},
                                    contents.tensors, "the adapter",
                                    [this](Index bytes) { return images_.take(bytes); });
}

void Publishing::publish(std::int64_t step) {
  if (std::exchange(published_step_, step) == step) return;
  const Buffer snapshot = take_snapshot();
  if (publisher_) publisher_->publish(step, [this, snapshot] { return pack(snapshot); });
}

void Publishing::report() {
  if (publisher_) publisher_->report();
}

bool Publishing::confirm(const std::function<bool()>& gives_up) {
  const double timeout = options_.publish.timeout.value_or(kDefaultPublishTimeout);
  return !world_.any(publisher_ && !publisher_->confirm(fabric::Seconds(timeout), gives_up));
}

}  // namespace graft
