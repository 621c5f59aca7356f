#pragma once

#include <memory>

#include "backend/backend.h"
#include "graft/options.h"

namespace graft {

/// These settle each `auto`, and throw InputError for what this build or machine cannot do.
int thread_count(const RuntimeOptions& options);
std::unique_ptr<Backend> make_backend(const RuntimeOptions& options);

}  // namespace graft
