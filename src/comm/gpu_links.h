#pragma once

#include "backend/backend.h"
#include "comm/communicator.h"

namespace graft {

/// Who talks to whom in a group.
enum class Pattern : std::uint8_t { All, Neighbours };

/// A communicator for the memory of a CUDA backend, among the ranks of `group`, whose own
/// communicator starts it and must outlive it. Its `wait` holds up the backend's operations, and
/// not the caller. It adds what it receives to `received_bytes`. Throws InputError without NCCL.
std::unique_ptr<Communicator> connect_gpus(const RankGroup& group, Backend& backend,
                                           Pattern pattern, Index& received_bytes);

/// Throws InputError unless NCCL is installed. It involves no other rank.
void require_nccl();

}  // namespace graft
