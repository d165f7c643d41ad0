// From a Python kernel to the core's Pipeline. ferrule/_runtime/pipelines.py describes the path.
#include <nanobind/stl/string.h>

#include "bindings/objects.h"

namespace ferrule::python {

const Pipeline& find_pipeline(nb::handle device, nb::handle subject) {
  if (const PyPipeline* pipeline = as<PyPipeline>(subject)) return *pipeline->core;
  // A kernel that has been used on this device has its pipeline's id in `_pipelines[device id]`.
  static PyObject* const attribute = PyUnicode_InternFromString("_pipelines");
  const Device& core = *nb::inst_ptr<PyDevice>(device)->core;
  const nb::object ids = nb::getattr(subject, attribute, nb::none());
  nb::object id;
  if (PyDict_CheckExact(ids.ptr())) {
    id = nb::borrow(PyDict_GetItem(ids.ptr(), nb::int_(core.id()).ptr()));
  }
  if (!id.is_valid()) id = call(device.attr("_pipeline_id"), subject);
  return core.pipeline(nb::cast<uint32_t>(id));
}

void bind_pipelines(nb::module_& module) {
  with_cached_type(nb::class_<PyPipeline>(module, "Pipeline"))
      .def(
          "__init__",
          [](PyPipeline* self, PyDevice& device, uint32_t id) {
            new (self) PyPipeline{device.core, &device.core->pipeline(id)};
          },
          "device"_a, "id"_a)
      .def_prop_ro(
          "name", [](const PyPipeline& self) { return self.core->name; },
          "The kernel's name, as error messages and profiles show it.")
      .def_prop_ro(
          "max_threads", [](const PyPipeline& self) { return self.core->max_threads; },
          "The most threads that a workgroup of this kernel may have on this device.")
      .def_prop_ro(
          "simd_width", [](const PyPipeline& self) { return self.core->simd_width; },
          "The number of lanes in a SIMD group.");
}

}  // namespace ferrule::python
