#include "native/keywords.h"

#include "config/config_file.h"
#include "platform/error.h"

namespace graft::python {

void set_keywords(config::Schema& schema, const Keywords& keywords, Reporter& reporter) {
  for (const auto& [keyword, value] : keywords) {
    config::Option* entry = schema.find(keyword);
    ensure(entry != nullptr, "a keyword that the schema has");
    if (const auto* items = std::get_if<std::vector<std::string>>(&value)) {
      entry->take_list(*items, keyword);
    } else {
      entry->take(std::get<std::string>(value), keyword);
    }
  }
  config::apply_config_file(schema, reporter);
  schema.check_ranges();
}

void Data::put_in(DataOptions& options) const {
  const config::Field target = config::paths(options.path, options.more_paths);
  for (const std::string& path : paths) target.set(path);
  options.contents = contents;
}

DataOptions data_options(const Data& data, const Keywords& keywords, Reporter& reporter) {
  DataOptions options;
  config::Schema schema;
  config::add_row_options(schema, options);
  config::add_max_length(schema, options);
  set_keywords(schema, keywords, reporter);
  data.put_in(options);
  return options;
}

SamplingOptions sampling_options(const Keywords& keywords, Reporter& reporter) {
  SamplingOptions options;
  config::Schema schema;
  config::add_sampling_options(schema, options);
  config::add_logprobs(schema, options);
  set_keywords(schema, keywords, reporter);
  config::warn_of_unused(schema, options, reporter);
  return options;
}

config::TrainCommand train_options(const Keywords& keywords, Reporter& reporter) {
  config::TrainCommand given;
  config::Schema schema;
  given.declare(schema);
  set_keywords(schema, keywords, reporter);
  given.settle(schema);
  // A config file may hold it.
  if (given.ranks > 1) schema.refuse_if_given("ranks", "in Python; use the command");
  return given;
}

}  // namespace graft::python
