#pragma once

#include <map>
#include <variant>

#include "config/commands.h"

// What Python passes, set through the schema. To fill a struct:
//
//     config::Schema schema;
//     config::add_row_options(schema, data);
//     set_keywords(schema, keywords, reporter);
namespace graft::python {

/// By keyword, a value or a list of them. `as_keywords` of _options.py makes it.
using Keywords = std::map<std::string, std::variant<std::string, std::vector<std::string>>>;

/// Also applies any config file, and checks the ranges. Throws InputError.
void set_keywords(config::Schema& schema, const Keywords& keywords, Reporter& reporter);

/// Files, or rows in memory under a name. `as_data` of _data.py makes it.
struct Data {
  std::vector<std::string> paths;
  std::shared_ptr<const std::string> contents;

  void put_in(DataOptions& options) const;
};

/// With the keywords of `RowOptions`, and `max_length`.
DataOptions data_options(const Data& data, const Keywords& keywords, Reporter& reporter);
SamplingOptions sampling_options(const Keywords& keywords, Reporter& reporter);
/// Nothing is required: `model`, `data`, `eval_data` and `output` are keywords like the others.
config::TrainCommand train_options(const Keywords& keywords, Reporter& reporter);

}  // namespace graft::python
