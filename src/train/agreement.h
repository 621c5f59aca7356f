#pragma once

#include "adapters/adapter.h"
#include "backend/gpu.h"
#include "comm/world.h"
#include "graft/train_options.h"
#include "parallel/mesh.h"
#include "train/run_settings.h"

// What the ranks of a run check at its start. Each `require` waits for all ranks, and throws
// InputError on all.
namespace graft {

void require_same_settings(World& world, const RunSettings& settings);
/// `what` ends the sentence "ranks 0 and N differ in their ...".
void require_same(World& world, std::string_view what, std::uint64_t fingerprint);
void require_same_arithmetic(World& world, const RankLayout& layout, Precision precision,
                             DType compute_type, const std::optional<Gpu>& gpu);
/// The first rank has just written it.
void require_shared_file(World& world, const Path& file);

/// Throws InputError for data that only one rank could read, such as a pipe.
void check_inputs_are_files(const TrainOptions& options);

std::uint64_t adapter_fingerprint(const AdapterData& adapter);

/// Says how the ranks are laid out, and warns of what they leave unused.
void announce_ranks(const World& world, const TrainOptions& options, const RankLayout& layout,
                    std::int64_t rows, Reporter& reporter);

}  // namespace graft
