#include "train/agreement.h"

#include <algorithm>

#include "backend/cpu/isa.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/random.h"
#include "parallel/layout_choice.h"
#include "platform/error.h"
#include "train/options.h"

namespace graft {

void require_same_settings(World& world, const RunSettings& settings) {
  if (world.group().alone()) return;
  const Json own = parse_json(dump_json(settings.shared), "this rank's settings");
  const Json first =
      parse_json(broadcast_text(world.group(), dump_json(own)), "the first rank's settings");
  world.together([&] {
    for (const auto& [name, value] : first.items()) {
      if (own.value(name, Json()) == value) continue;
      fail_input("{} is {}, but {} on rank 0; give all ranks the same options", option(name),
                 dump_json(own.value(name, Json())), dump_json(value));
    }
  });
}

void require_same(World& world, std::string_view what, std::uint64_t fingerprint) {
  const std::vector<std::uint64_t> all = gather_values(world.group(), fingerprint);
  const auto other = std::ranges::find_if(all, [&](std::uint64_t own) { return own != all[0]; });
  if (other == all.end()) return;
  world.together(
      [&] { fail_input("ranks 0 and {} differ in their {}", other - all.begin(), what); });
}

void require_same_arithmetic(World& world, const RankLayout& layout, Precision precision,
                             DType compute_type, const std::optional<Gpu>& gpu) {
  require_same(world, format_message("precision; set @precision"),
               static_cast<std::uint64_t>(precision));
  require_same(world, "float type beside int8; set GRAFT_ISA",
               static_cast<std::uint64_t>(compute_type));
  if (layout.tensor == 1) return;
  // A tensor group computes its routing on every rank, and all must round alike.
  if (gpu) {
    require_same(world, format_message("kind of GPU, which @tensor-parallel forbids"),
                 hash_text(gpu->name + gpu_software()));
  } else {
    require_same(world,
                 format_message("instruction set, which @tensor-parallel forbids; set GRAFT_ISA"),
                 static_cast<std::uint64_t>(best_isa()));
  }
}

void require_shared_file(World& world, const Path& file) {
  if (world.group().alone()) return;
  const auto contents = [&]() -> std::string {
    try {
      return read_file(file, kMaxJsonFileBytes);
    } catch (const InputError&) {
      return "";
    }
  };
  require_same(
      world,
      format_message("view of {}; give all the same @output, on a file system that they share",
                     folder_of(file).string()),
      hash_text(contents()));
}

void check_inputs_are_files(const TrainOptions& options) {
  for (const std::string& path : all_data_paths(options)) {
    std::error_code unknown;
    if (path != "-" && !path.starts_with("/dev/fd/") && !std::filesystem::is_other(path, unknown)) {
      continue;
    }
    fail_input("every rank reads the data, so '{}' will not do; save it as a file", path);
  }
}

std::uint64_t adapter_fingerprint(const AdapterData& adapter) {
  std::uint64_t hash = 0;
  const auto add = [&](ModuleId module, const StoredTensor& tensor) {
    hash = derive_key(derive_key(hash, module), element_count(tensor.shape));
    hash = hash_bytes(tensor.bytes, hash);
  };
  for (const LoraPair& pair : adapter.pairs) {
    hash = derive_key(hash, std::bit_cast<std::uint32_t>(adapter.scale(pair)));
    add(pair.module, pair.a);
    add(pair.module, pair.b);
  }
  for (const SavedModule& saved : adapter.saved) {
    if (saved.weight) add(saved.module, *saved.weight);
    if (saved.bias) add(saved.module, *saved.bias);
  }
  return hash;
}

void announce_ranks(const World& world, const TrainOptions& options, const RankLayout& layout,
                    std::int64_t rows, Reporter& reporter) {
  if (layout.ranks > 1) {
    reporter.notice(fmt::format("{} ranks: {}", layout.ranks, layout.description()));
  }
  warn_of_layout(options.parallel, layout, reporter);
  if (const std::int64_t step_rows = std::min(options.batch_size, rows);
      step_rows < layout.data()) {
    reporter.warning(
        format_message("a step has {} row{} for {} ranks that take different rows, so some idle; "
                       "raise @batch-size",
                       step_rows, step_rows == 1 ? "" : "s", layout.data()));
  }
  const Neighbours& machine = world.neighbours();
  const bool as_asked =
      options.runtime.threads > 0 && options.runtime.threads * machine.ranks <= machine.bound_cores;
  if (machine.bound_cores < machine.offered_cores && !as_asked) {
    reporter.warning(fmt::format(
        "the launcher has bound this machine's ranks to {} of its {} cores; use `mpirun --bind-to "
        "none`, or `srun --cpus-per-task`",
        machine.bound_cores, machine.offered_cores));
  }
}

}  // namespace graft
