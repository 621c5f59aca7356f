#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "weights/model_weights.h"

namespace graft {

/// Printable text that stands for a model's weights, to be stored with what is trained on it. It
/// is computed once for a model and its copies, from a part of every row.
std::string model_identity(const ModelWeights& model);

/// Nothing if `model` is the model of `identity`, or a copy of it in another type or file format.
/// Otherwise what differs, as a phrase. Throws InputError if `identity` is damaged.
std::optional<std::string> identity_mismatch(std::string_view identity, const ModelWeights& model);

/// For `--resume`: 16 hexadecimal digits that change with the weights' types, form or bytes. Of a
/// model over 2 GiB it reads 2 GiB, evenly spread, and what `model_identity` reads.
std::string weights_digest(const ModelWeights& model);

}  // namespace graft
