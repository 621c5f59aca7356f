#include "native/schemas.h"

#include <fmt/format.h>

#include <array>
#include <map>

#include "base/strings.h"
#include "config/commands.h"

namespace graft::python {
namespace {

Json describe(config::Schema& schema) {
  constexpr std::array kRules = {"fixed", "input", "same on ranks", "free"};
  Json entries = Json::array();
  for (const config::Option& entry : schema.options()) {
    entries.push_back(
        {{"name", entry.name},
         {"placeholder", entry.placeholder},
         {"help", entry.help},
         {"section", entry.section},
         {"default", entry.default_text},
         {"range", entry.range.text},
         {"resume", entry.resume ? kRules.at(static_cast<std::size_t>(*entry.resume)) : ""},
         {"type", entry.type},
         {"is_positional", entry.is_positional},
         {"is_repeatable", entry.is_repeatable},
         {"is_path_list", entry.is_path_list}});
  }
  return entries;
}

template <class Options, class Declare>
Json describe(Declare declare) {
  Options options;
  config::Schema schema;
  declare(schema, options);
  return describe(schema);
}

template <class Command>
Json describe() {
  return describe<Command>([](config::Schema& schema, Command& given) { given.declare(schema); });
}

Json describe_groups() {
  const auto add_model = [](config::Schema& schema, config::EngineCommand& given) {
    given.declare_model(schema);
    given.declare_engine(schema);
  };
  return {{"ModelOptions", describe<config::EngineCommand>(add_model)},
          {"RowOptions", describe<DataOptions>(config::add_row_options)},
          {"SamplingOptions", describe<SamplingOptions>(config::add_sampling_options)},
          {"LogprobsOptions", describe<SamplingOptions>(config::add_logprobs)},
          {"EvalOptions", describe<EvalOptions>(config::add_eval_options)},
          {"ExportOptions", describe<ExportOptions>(config::add_export_options)},
          {"TrainOptions", describe<config::TrainCommand>()}};
}

std::map<std::string, std::string> types_by_name() {
  std::map<std::string, std::string> types;
  for (const Json& group : describe_groups()) {
    for (const Json& entry : group) types[entry["name"]] = entry["type"];
  }
  return types;
}

}  // namespace

std::string describe_schemas() {
  const Json commands = {{"train", describe<config::TrainCommand>()},
                         {"plan", describe<config::PlanCommand>()},
                         {"eval", describe<config::EvalCommand>()},
                         {"generate", describe<config::GenerateCommand>()},
                         {"chat", describe<config::ChatCommand>()},
                         {"serve", describe<config::ServeCommand>()},
                         {"store", describe<config::StoreCommand>()},
                         {"data", describe<config::DataCommand>()},
                         {"export", describe<config::ExportCommand>()}};
  return dump_json({{"commands", commands}, {"groups", describe_groups()}});
}

std::string as_keyword(std::string_view name, std::string_view value) {
  static const std::map<std::string, std::string> types = types_by_name();
  const auto found = types.find(std::string(name));
  if (found == types.end() || found->second.empty()) {
    return fmt::format("--{}{}{}", name, value.empty() ? "" : " ", value);
  }
  const std::string& type = found->second;
  std::string keyword = replace_all(name, "-", "_");
  if (type == "bool") return keyword + (value == "false" ? "=False" : "=True");
  if (value.empty()) return keyword;
  const bool is_number = (type.starts_with("int") || type == "float") && value != "auto";
  const bool is_ready = is_number || value.starts_with('\'');
  return fmt::format("{0}={1}{2}{1}", keyword, is_ready ? "" : "\"", value);
}

}  // namespace graft::python
