#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/checkpoint.h"

namespace graft {

/// Printable text that stands for a model's weights, to be stored with what is trained on it.
std::string model_identity(const Checkpoint& model);

/// Nothing if `model` is the model of `identity`, or a copy of it in another type or file format.
/// Otherwise what differs, as a phrase. Throws InputError if `identity` is damaged.
std::optional<std::string> identity_mismatch(std::string_view identity, const Checkpoint& model);

}  // namespace graft
