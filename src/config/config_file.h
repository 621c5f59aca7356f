#pragma once

#include "config/schema.h"
#include "graft/reporter.h"

namespace graft::config {

/// One top-level key of a YAML file.
struct ConfigEntry {
  /// `Nested` is a list of more than plain values.
  enum class Form { Empty, Scalar, List, Mapping, Nested };

  std::string key;
  int line = 0;
  Form form = Form::Empty;
  /// As a command line would spell it: a list with commas, anything deeper as JSON.
  std::string value;
  /// Of a `List`. A path may hold a comma.
  std::vector<std::string> items;
};

/// If the option `config` is given, its file sets the options that are not. The file is one YAML
/// mapping, of our own keys or of TRL's.
void apply_config_file(Schema& schema, Reporter& reporter);

/// No shell reads a config file, so a path's `~/` is expanded by this.
std::string with_home(const std::string& path);

}  // namespace graft::config
