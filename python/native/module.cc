#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "base/json.h"
#include "base/utf8.h"
#include "config/trl_config.h"
#include "native/schemas.h"
#include "native/session.h"
#include "native/training.h"
#include "platform/error.h"

// graft._native. python/graft/_native.pyi has its types.
namespace graft::python {
namespace {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void raise_as(const char* name, std::string_view message) {
  // A message may quote bytes from a file.
  std::string text;
  utf8::append_repaired(message, text);
  PyErr_SetString(nb::module_::import_("graft._errors").attr(name).ptr(), text.c_str());
}

void translate_exception(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    raise_as("InputError", error.what());
  } catch (const Error& error) {
    raise_as("Error", error.what());
  } catch (const Interrupted&) {
    raise_as("Error", "the call was stopped");
  }
}

Json gguf_value(const GgufValue& value) {
  Json items = Json::array();
  for (const std::string& text : value.texts) items.push_back(text);
  for (const double real : value.reals) items.push_back(real);
  for (const std::int64_t integer : value.integers) {
    if (value.type == GgufType::Bool) {
      items.push_back(integer != 0);
    } else if (value.type == GgufType::U64) {
      items.push_back(static_cast<std::uint64_t>(integer));
    } else {
      items.push_back(integer);
    }
  }
  return value.is_array ? items : items.at(0);
}

std::string describe_view(const GgufView& view) {
  Json metadata = Json::object();
  for (const auto& [key, value] : view.metadata()) metadata[key] = gguf_value(value);
  Json tensors = Json::array();
  for (const GgufView::Tensor& tensor : view.tensors()) {
    tensors.push_back(Json::array({tensor.name, tensor.dimensions, tensor.type}));
  }
  return dump_json({{"metadata", metadata}, {"tensors", tensors}, {"unread", view.unread()}});
}

void read_view(const GgufView& view, const std::string& name, std::int64_t first_row,
               const nb::ndarray<float, nb::c_contig, nb::device::cpu>& values) {
  const nb::gil_scoped_release released;
  view.read(name, first_row, {values.data(), values.size()});
}

Data rows_in_memory(const std::string& name, const nb::bytes& contents) {
  return {{name}, std::make_shared<const std::string>(contents.c_str(), contents.size())};
}

void bind(nb::module_& module) {
  // A model that is still open when Python ends is no fault.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_exception);
  set_option_spelling(as_keyword);
  module.attr("version") = GRAFT_VERSION;
  module.def("own_name_of", [](const std::string& name) { return config::own_name_of(name); });
  module.def("schemas", describe_schemas);
  nb::class_<Data>(module, "Data")
      .def(nb::init<std::vector<std::string>>())
      .def_static("in_memory", rows_in_memory);
  nb::class_<Channel>(module, "Channel")
      .def(nb::init<>())
      .def("take", &Channel::take, WithoutGil())
      .def("finish", &Channel::finish)
      .def("asked_logprobs", &Channel::asked_logprobs)
      .def("answer_loss", &Channel::answer_loss)
      .def("stop", &Channel::stop);
  nb::class_<GgufView>(module, "GgufView")
      .def("describe", describe_view, WithoutGil())
      .def("read", read_view, nb::arg(), nb::arg(), nb::arg().noconvert());
  nb::class_<Session>(module, "Session")
      .def(nb::init<>())
      .def("open", &Session::open, WithoutGil())
      .def("close", &Session::close, WithoutGil())
      .def("stream", &Session::stream, WithoutGil())
      .def("answer_rows", &Session::answer_rows, WithoutGil())
      .def("evaluate", &Session::evaluate, WithoutGil())
      .def("write", &Session::write, WithoutGil())
      .def("view", &Session::view, WithoutGil())
      .def("select", &Session::select)
      .def("new_adapter", &Session::new_adapter, WithoutGil())
      .def("load_adapter", &Session::load_adapter, WithoutGil())
      .def("drop", &Session::drop, WithoutGil())
      .def("logprobs", &Session::logprobs, WithoutGil())
      .def("forward_backward", &Session::forward_backward, WithoutGil())
      .def("optim_step", &Session::optim_step, WithoutGil())
      .def("sample", &Session::sample, WithoutGil())
      .def("save", &Session::save, WithoutGil());
  nb::class_<Training>(module, "Training")
      .def(nb::init<>())
      .def("open", &Training::open, WithoutGil())
      .def("steps_done", &Training::steps_done)
      .def("total_steps", &Training::total_steps)
      .def("output", &Training::output)
      .def("step", &Training::step, WithoutGil())
      .def("save", &Training::save, WithoutGil())
      .def("close", &Training::close, WithoutGil())
      .def("discard", &Training::discard, WithoutGil());
}

}  // namespace
}  // namespace graft::python

NB_MODULE(_native, module) { graft::python::bind(module); }
