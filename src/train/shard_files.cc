#include "train/shard_files.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/json.h"
#include "formats/safetensors.h"

namespace graft {
namespace {

constexpr int kFormat = 1;
constexpr const char* kIndexKey = "graft_shard";

Path shard_path(const Path& save, int rank) {
  return save / fmt::format("shard-{:05}.safetensors", rank);
}

std::string piece_name(std::string_view tensor, Index first, Quantity quantity) {
  return fmt::format("{}@{}{}", tensor, first, suffix_of(quantity));
}

Json as_json(const AxisRuns& runs) {
  Json list = Json::array();
  for (const AxisRun& run : runs) list.push_back({run.first, run.count});
  return list;
}

Range range_of(const Json& pair) { return {pair.at(0), pair.at(1)}; }

AxisRuns runs_of(const Json& list) {
  AxisRuns runs;
  for (const Json& pair : list) runs.push_back({range_of(pair)});
  return runs;
}

bool lies_within(Range range, Index size) {
  return range.first >= 0 && range.count > 0 && range.first <= size &&
         range.count <= size - range.first;
}

bool lie_within(const AxisRuns& runs, Index size) {
  Index end = 0;
  return !runs.empty() && std::ranges::all_of(runs, [&](const AxisRun& run) {
    return lies_within(run, size) && std::exchange(end, run.end()) <= run.first;
  });
}

struct SavedPiece {
  TensorCut cut;
  Index first = 0;
  StoredTensor values;

  bool fits(Index rows, Index cols) const {
    return values.type == DType::F32 && cut.matrix_rows > 0 &&
           lies_within(cut.matrices, rows / cut.matrix_rows) &&
           lie_within(cut.rows, cut.matrix_rows) && lie_within(cut.cols, cols) &&
           lies_within({first, element_count(values.shape)}, cut.size());
  }

  // Fills in what it has of one of the whole tensor's rows.
  void read(Index whole_row, std::span<float> to) const {
    const std::optional<Index> row = cut.own_row(whole_row);
    if (!row) return;
    Index place = *row * cut.col_count();
    for (const AxisRun& run : cut.cols) {
      const Range own = overlap({place, run.count}, {first, element_count(values.shape)});
      if (own.count > 0) {
        decode_values(DType::F32, &values.bytes[float_bytes(DType::F32, own.first - first)],
                      to.subspan(run.first + own.first - place, own.count));
      }
      place += run.count;
    }
  }
};

class SavedShards {
 public:
  SavedShards(Path save, Quantity quantity) : save_(std::move(save)) {
    for (int rank = 0, ranks = 1; rank < ranks; ++rank) ranks = add_file(rank, quantity);
  }

  const std::vector<SavedPiece>& pieces_of(const TrainedTensor& tensor) {
    const std::vector<SavedPiece>& pieces = pieces_[tensor.name];
    const Index cols = tensor.shape.back();
    Index missing = element_count(tensor.shape);
    for (const SavedPiece& piece : pieces) {
      if (!piece.fits(element_count(tensor.shape) / cols, cols)) {
        fail_input("{}: a piece of '{}' does not fit it", save_.string(), tensor.name);
      }
      missing -= element_count(piece.values.shape);
    }
    if (missing != 0)
      fail_input("{}: the pieces of '{}' do not add up", save_.string(), tensor.name);
    return pieces;
  }

  // One rank reads them all to write the result, and must not end up holding them.
  void count_reading(Index values) {
    constexpr Index kMostHeld = 1 << 22;
    if ((unreleased_ += values) < kMostHeld) return;
    unreleased_ = 0;
    for (const Safetensors& file : files_) file.release_pages();
  }

 private:
  // Gives the number of ranks that saved.
  int add_file(int rank, Quantity quantity) try {
    const Path path = shard_path(save_, rank);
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
      const Index first = piece.at("first");
      pieces_[name].push_back({{piece.at("matrix_rows"), range_of(piece.at("matrices")),
                                runs_of(piece.at("rows")), runs_of(piece.at("cols"))},
                               first,
                               file.get(piece_name(name, first, quantity))});
    }
    return index.at("ranks");
  } catch (const Json::exception& error) {
    fail_input("{} is damaged: {}", shard_path(save_, rank).string(), error.what());
  }

  Path save_;
  std::vector<Safetensors> files_;
  std::map<std::string, std::vector<SavedPiece>> pieces_;
  std::atomic<Index> unreleased_ = 0;
};

}  // namespace

std::string_view suffix_of(Quantity quantity) {
  if (quantity == Quantity::Value) return "";
  return quantity == Quantity::FirstMoment ? ".exp_avg" : ".exp_avg_sq";
}

void write_shard(const Path& save, const RankGroup& world, const Parameters& parameters) {
  std::vector<Buffer> views;
  std::vector<TensorToWrite> tensors;
  Json index = {
      {"format", kFormat}, {"rank", world.rank}, {"ranks", world.size}, {"pieces", Json::array()}};
  for (const Quantity quantity : parameters.quantities()) {
    const auto* all =
        reinterpret_cast<const float*>(views.emplace_back(parameters.view(quantity)).get());
    for (const auto& [tensor, values, offset, owned] : parameters.pieces()) {
      if (!owned) continue;
      tensors.push_back(
          {piece_name(tensor->whole->name, values.first, quantity),
           StoredTensor::of({all + offset, all + offset + values.count}, {values.count})});
      if (quantity != Quantity::Value) continue;
      const TensorCut& cut = tensor->cut;
      index["pieces"].push_back({{"tensor", tensor->whole->name},
                                 {"matrix_rows", cut.matrix_rows},
                                 {"matrices", {cut.matrices.first, cut.matrices.count}},
                                 {"rows", as_json(cut.rows)},
                                 {"cols", as_json(cut.cols)},
                                 {"first", values.first}});
    }
  }
  write_safetensors(shard_path(save, world.rank), tensors, {{kIndexKey, dump_json(index)}});
}

bool holds_shards(const Path& save) {
  std::error_code unknown;
  const auto is_shard = [](const Path& file) {
    return file.filename().string().starts_with("shard-");
  };
  return std::any_of(std::filesystem::directory_iterator(save, unknown), {}, is_shard);
}

TensorSource read_shards(const Path& save, Quantity quantity) {
  return [shards = std::make_shared<SavedShards>(save, quantity)](const TrainedTensor& tensor) {
    const auto decode = [shards, &pieces = shards->pieces_of(tensor), cols = tensor.shape.back()](
                            Index first, std::span<float> values) {
      for (const SavedPiece& piece : pieces) {
        for (Index row = 0; row * cols < std::ssize(values); ++row) {
          piece.read(first + row, values.subspan(row * cols, cols));
        }
      }
      shards->count_reading(std::ssize(values));
    };
    return LazyTensor{.shape = tensor.shape, .decode = decode};
  };
}

}  // namespace graft
