#include "train/checkpoints/shard_files.h"

#include <algorithm>
#include <atomic>

#include "base/json.h"
#include "base/paths.h"
#include "formats/safetensors.h"
#include "formats/write_safetensors.h"
#include "platform/error.h"
#include "train/checkpoints/tensor_pieces.h"

namespace graft {
namespace {

constexpr int kFormat = 1;
constexpr const char* kIndexKey = "graft_shard";

Path shard_path(const Path& checkpoint, int rank) {
  return checkpoint / fmt::format("shard-{:05}.safetensors", rank);
}

std::string piece_name(std::string_view tensor, Index first, std::string_view state) {
  return fmt::format("{}@{}{}", tensor, first, suffix_of(state));
}

class SavedShards {
 public:
  SavedShards(Path checkpoint, std::string_view state) : checkpoint_(std::move(checkpoint)) {
    for (int rank = 0, ranks = 1; rank < ranks; ++rank) ranks = add_file(rank, state);
  }

  LazyTensor whole(const TrainedTensor& tensor) {
    return join_pieces(tensor, pieces_[tensor.name], checkpoint_.string());
  }

  // One rank reads them all to write the result, and must not end up holding them.
  void count_reading(Index values) {
    constexpr Index kMaxHeld = 1 << 22;
    if ((unreleased_ += values) < kMaxHeld) return;
    unreleased_ = 0;
    for (const Safetensors& file : files_) file.release_pages();
  }

 private:
  // Gives the number of ranks that saved.
  int add_file(int rank, std::string_view state) try {
    const Path path = shard_path(checkpoint_, rank);
    const Safetensors& file = files_.emplace_back(Safetensors::open_file(path));
    const auto text = file.metadata().find(kIndexKey);
    if (text == file.metadata().end()) fail_input("{} has no index of its pieces", path.string());
    const Json index = parse_json(text->second, path.string());
    if (index.at("format") != kFormat) {
      fail_input("{} has format {}, and this release reads format {}; use a newer one",
                 path.string(), dump_json(index.at("format")), kFormat);
    }
    if (index.at("rank") != rank) fail_input("{} is another rank's shard", path.string());
    for (const Json& piece : index.at("pieces")) {
      const std::string name = piece.at("tensor");
      pieces_[name].emplace_back(piece, file.get(piece_name(name, piece.at("first"), state)));
    }
    return index.at("ranks");
  } catch (const Json::exception& error) {
    fail_input("{} is damaged: {}", shard_path(checkpoint_, rank).string(), error.what());
  }

  Path checkpoint_;
  std::vector<Safetensors> files_;
  std::map<std::string, std::vector<PlacedPiece>> pieces_;
  std::atomic<Index> unreleased_ = 0;
};

}  // namespace

std::string suffix_of(std::string_view state) {
  return state == kValues ? "" : fmt::format(".{}", state);
}

void write_shard(const Path& checkpoint, const RankGroup& world, const ParameterGroup& parameters) {
  std::vector<OutputTensor> tensors;
  Json index = {
      {"format", kFormat}, {"rank", world.rank}, {"ranks", world.size}, {"pieces", Json::array()}};
  for (const std::string& state : parameters.names()) {
    const ParameterGroup::Reader read = parameters.reader(state);
    for (const TensorPiece& piece : parameters.pieces()) {
      const auto& [tensor, values, offset, owned] = piece;
      if (!owned) continue;
      tensors.push_back(
          {piece_name(tensor->whole->name, values.first, state), read(offset, {values.count})});
      if (state == kValues) index["pieces"].push_back(describe_piece(piece));
    }
  }
  write_safetensors(shard_path(checkpoint, world.rank), tensors, {{kIndexKey, dump_json(index)}});
}

bool holds_shards(const Path& checkpoint) {
  std::error_code unknown;
  const auto is_shard = [](const Path& file) {
    return file.filename().string().starts_with("shard-");
  };
  return std::any_of(std::filesystem::directory_iterator(checkpoint, unknown), {}, is_shard);
}

bool holds_all_shards(const Path& checkpoint, int ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    if (!is_file(shard_path(checkpoint, rank))) return false;
  }
  return true;
}

TensorSource read_shards(const Path& checkpoint, std::string_view state) {
  return [shards = std::make_shared<SavedShards>(checkpoint, state)](const TrainedTensor& tensor) {
    const auto decode = [shards, whole = shards->whole(tensor)](Index first,
                                                                std::span<float> values) {
      whole.decode(first, values);
      shards->count_reading(std::ssize(values));
    };
    return LazyTensor{.shape = tensor.shape, .decode = decode};
  };
}

}  // namespace graft
