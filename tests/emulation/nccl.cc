// A stand-in for NCCL, with the calls that Graft makes, as nccl.h documents them. Processes pass
// files in a folder that the id names. As with NCCL, a transfer holds up its stream until the other
// side has taken part, and only those of one group go on together. All others take turns, in the
// order of their calls, which is what NCCL asks its users to be ready for.

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <thread>

#include "emulation/device.h"

using namespace graft::emulation;
namespace fs = std::filesystem;

// NOLINTNEXTLINE(readability-identifier-naming)
struct ncclComm {
  fs::path folder;
  int rank;
  int size;
  std::map<std::string, int> counts;

  /// The next message of its kind to a rank, or from one.
  fs::path to(int other, const char* kind) { return next(kind, rank, other, "sent"); }
  fs::path from(int other, const char* kind) { return next(kind, other, rank, "taken"); }

  fs::path next(const char* kind, int sender, int receiver, const char* side) {
    const std::string name =
        kind + ("-" + std::to_string(sender) + "-" + std::to_string(receiver) + "-");
    return folder / (name + std::to_string(counts[name + side]++));
  }
};

namespace {

void write_file(const fs::path& file, const void* bytes, std::size_t count) {
  const fs::path unfinished = fs::path(file) += ".part";
  std::ofstream(unfinished, std::ios::binary)
      .write(static_cast<const char*>(bytes), static_cast<std::streamsize>(count));
  fs::rename(unfinished, file);
}

bool take_file(const fs::path& file, void* bytes, std::size_t count) {
  std::ifstream in(file, std::ios::binary);
  if (!in) return false;
  require(fs::file_size(file) == count, "both sides of a transfer to give the same size");
  in.read(static_cast<char*>(bytes), static_cast<std::streamsize>(count));
  fs::remove(file);
  return true;
}

Work sending(fs::path file, const void* bytes, std::size_t count) {
  return [=, file = std::move(file), written = false]() mutable {
    require_on_device(bytes, count);
    if (!std::exchange(written, true)) write_file(file, bytes, count);
    return !fs::exists(file);
  };
}

Work receiving(fs::path file, void* bytes, std::size_t count) {
  return [=, file = std::move(file)] {
    require_on_device(bytes, count);
    return take_file(file, bytes, count);
  };
}

Work together(std::vector<Work> parts) {
  return [parts = std::move(parts)]() mutable {
    for (Work& part : parts) {
      if (part && part()) part = nullptr;
    }
    return std::ranges::none_of(parts, [](const Work& part) { return static_cast<bool>(part); });
  };
}

struct Group {
  int depth = 0;
  cudaStream_t stream = nullptr;
  std::vector<Work> parts;
};
thread_local Group group;

ncclResult_t submit(const char* name, cudaStream_t stream, Work work) {
  trace("nccl", name);
  ncclGroupStart();
  require(group.parts.empty() || group.stream == stream, "a group to have one stream");
  group.stream = stream;
  group.parts.push_back(std::move(work));
  return ncclGroupEnd();
}

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  require(type == ncclUint8 || type == ncclFloat32, "bytes or floats");
  return type == ncclUint8 ? count : count * sizeof(float);
}

Work broadcasting(const void* from, void* to, std::size_t bytes, int root, ncclComm_t comm) {
  if (comm->rank != root) return receiving(comm->from(root, "all"), to, bytes);
  std::vector<Work> parts{[=] {
    require_on_device(from, bytes);
    require_on_device(to, bytes);
    std::memmove(to, from, bytes);
    return true;
  }};
  for (int rank = 0; rank < comm->size; ++rank) {
    if (rank != root) parts.push_back(sending(comm->to(rank, "all"), from, bytes));
  }
  return together(std::move(parts));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
const char* ncclGetErrorString(ncclResult_t /*result*/) { return "the stand-in refused it"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  (fs::temp_directory_path() / "nccl-XXXXXX").string().copy(id->internal, sizeof id->internal - 1);
  return ::mkdtemp(id->internal) != nullptr ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  const int gpu = current_gpu();
  if (gpu < 0 || rank < 0 || rank >= size) return ncclInvalidArgument;
  auto own = std::make_unique<ncclComm>(ncclComm{id.internal, rank, size, {}});
  // The last to leave removes the folder.
  write_file(own->folder / ("member-" + std::to_string(rank)), "", 0);
  for (int other = 0; other < size; ++other) write_file(own->to(other, "gpu"), &gpu, sizeof gpu);
  bool shares_gpu = false;
  for (int other = 0; other < size; ++other) {
    int theirs = 0;
    for (const fs::path file = own->from(other, "gpu"); !take_file(file, &theirs, sizeof theirs);) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    shares_gpu |= other != rank && theirs == gpu;
  }
  if (shares_gpu) return ncclInvalidUsage;
  run_in_background();
  *comm = own.release();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  std::error_code still_in_use;
  fs::remove(comm->folder / ("member-" + std::to_string(comm->rank)));
  fs::remove(comm->folder, still_in_use);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* state) {
  *state = setting("LINK_FAILS", 0) == 0 ? ncclSuccess : ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0 || group.parts.empty()) return ncclSuccess;
  static long started = 0;
  static long ended = 0;
  enqueue(group.stream, [turn = started++, all = together(std::exchange(group.parts, {}))] {
    if (turn != ended || !all()) return false;
    ++ended;
    return true;
  });
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit("send", stream, sending(comm->to(peer, "pair"), from, bytes_of(count, type)));
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return submit("receive", stream, receiving(comm->from(peer, "pair"), to, bytes_of(count, type)));
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return submit("broadcast", stream, broadcasting(from, to, bytes_of(count, type), root, comm));
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const std::size_t bytes = bytes_of(count, type);
  std::vector<Work> parts(comm->size);
  for (int root = 0; root < comm->size; ++root) {
    parts[root] = broadcasting(from, static_cast<char*>(to) + root * bytes, bytes, root, comm);
  }
  return submit("gather", stream, together(std::move(parts)));
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t how, ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclFloat32 || how != ncclSum) return ncclInvalidArgument;
  const std::size_t bytes = bytes_of(count, type);
  const auto all = std::make_shared<std::vector<float>>(comm->size * count);
  std::vector<Work> parts;
  for (int rank = 0; rank < comm->size; ++rank) {
    parts.push_back(sending(comm->to(rank, "sum"), from, bytes));
    parts.emplace_back([=, file = comm->from(rank, "sum")] {
      return take_file(file, all->data() + rank * count, bytes);
    });
  }
  return submit("sum", stream, [=, exchange = together(std::move(parts))] {
    if (!exchange()) return false;
    require_on_device(to, bytes);
    for (std::size_t i = count; i < all->size(); ++i) (*all)[i % count] += (*all)[i];
    std::memcpy(to, all->data(), bytes);
    return true;
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
