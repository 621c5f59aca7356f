#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"
#include "graft/reporter.h"
#include "graft/train_options.h"

namespace graft {

/// The flags that name a run's files and say how to read them.
Json inputs_of(const TrainOptions& options);

/// The flags that shape a run's prompts, as a JSON object. Empty if there are none, or no run.
std::string prompt_flags(const TrainOptions& options);
std::string read_prompt_flags(const Path& folder);

/// Those of them that a conversation rendered with `chat` lacks.
std::vector<std::string> chat_flags_left_out(std::string_view flags, const ChatOptions& chat);
void warn_of_flags_left_out(std::string_view source, std::string_view flags,
                            const ChatOptions& chat, Reporter& reporter);

}  // namespace graft
