#pragma once

#include "cli/flags.h"
#include "graft/export.h"

namespace graft::cli {

/// What an export writes, and where.
void add_export_flags(Flags& flags, ExportOptions& options);
void add_converter_recompute_flag(Flags& flags, std::optional<Recompute>& recompute);

std::string export_as_json(const ExportOptions& options, const ExportResult& result);

}  // namespace graft::cli
