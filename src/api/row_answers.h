#pragma once

#include <span>

#include "graft/engine.h"

namespace graft {

/// Names the rows that the engine could not answer though they were read, and the answers
/// that a length limit cut short. `answers` are those to `prompts`.
void report_unfinished_rows(std::span<const Prompt> prompts, std::span<const Completion> answers,
                            Reporter& reporter);

}  // namespace graft
