#include "bindings/pipelines.h"

#include <nanobind/stl/string.h>

#include <cstring>

namespace ferrule::python {
namespace {

// What a kernel is specialised on, as a key for `kernel._pipelines`. ferrule/_runtime/variants.py
// reads it. After the device's id, each slot has three bytes: its dtype's tag, or 255; the number
// of its merged axes, which is 0 if it is contiguous; and flags.
nb::bytes variant_key(uint64_t device, std::span<const Argument> arguments) {
  enum Flags : uint8_t { kContiguousRows = 1, kContiguousMergedRows = 2, kWide = 4 };
  uint8_t key[sizeof device + 3 * kMaxSlots], *next = key + sizeof device;
  std::memcpy(key, &device, sizeof device);
  for (const Argument& argument : arguments) {
    const bool is_alias = argument.kind == Argument::Kind::Same && argument.same < arguments.size();
    const View* view = is_alias ? arguments[argument.same].view : argument.view;
    const Strides* strides = view ? view->strides.get() : nullptr;
    uint8_t flags = 0;
    if (strides && view->has_contiguous_rows()) flags |= kContiguousRows;
    if (strides && strides->merged.back().stride == 1) flags |= kContiguousMergedRows;
    if (strides && strides->last > INT32_MAX) flags |= kWide;
    *next++ = view && view->dtype ? uint8_t(*view->dtype) : UINT8_MAX;
    *next++ = strides ? uint8_t(strides->merged.size()) : 0;
    *next++ = flags;
  }
  return nb::bytes(key, next - key);
}

struct Found {
  const Pipeline* pipeline = nullptr;
  bool takes_any_contiguous = false;  // it is not just for the types of these arguments
};

// Looks among the pipelines that `subject` has already. `_pipelines` has the id for contiguous
// arguments under the device's id, and any other under its `variant_key`.
Found look_up(const Device& device, nb::handle subject, std::span<const Argument> arguments,
              bool are_contiguous) {
  if (const PyPipeline* given = as<PyPipeline>(subject)) {
    if (are_contiguous || given->core->device != device.id()) return {given->core, are_contiguous};
  }
  static PyObject* const attribute = PyUnicode_InternFromString("_pipelines");
  const nb::object ids = nb::getattr(subject, attribute, nb::none());
  if (!PyDict_CheckExact(ids.ptr())) return {};
  const auto under = [&](nb::handle key) -> const Pipeline* {
    const nb::handle id = PyDict_GetItem(ids.ptr(), key.ptr());
    return id ? &device.pipeline(nb::cast<uint32_t>(id)) : nullptr;
  };
  if (const Pipeline* plain = are_contiguous ? under(nb::int_(device.id())) : nullptr) {
    return {plain, true};
  }
  return {under(variant_key(device.id(), arguments))};
}

const Pipeline& compile(nb::handle device, nb::handle subject,
                        std::span<const Argument> arguments) {
  const Device& core = *nb::inst_ptr<PyDevice>(device)->core;
  const nb::bytes key = variant_key(core.id(), arguments);
  return core.pipeline(nb::cast<uint32_t>(call(device.attr("_pipeline_id"), subject, key)));
}

}  // namespace

const Pipeline& find_pipeline(nb::handle device, nb::handle subject,
                              std::span<const Argument> arguments) {
  const bool are_contiguous =
      std::ranges::none_of(arguments, [](const Argument& a) { return a.view && a.view->strides; });
  const Found found =
      look_up(*nb::inst_ptr<PyDevice>(device)->core, subject, arguments, are_contiguous);
  return found.pipeline ? *found.pipeline : compile(device, subject, arguments);
}

const Pipeline& bind_pipeline(nb::handle device, nb::handle subject, nb::handle args,
                              Arguments& arguments, RecentPipelines* recent) {
  arguments.own(args);
  const auto [pipeline, takes_any_contiguous] = look_up(
      *nb::inst_ptr<PyDevice>(device)->core, subject, arguments, arguments.are_contiguous());
  if (!pipeline) return compile(device, subject, arguments);
  if (recent && takes_any_contiguous) recent->remember(subject, *pipeline);
  return *pipeline;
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
