// The module ferrule._core, and the native base of ferrule.Device.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdlib>

#include "bindings/arguments.h"
#include "bindings/help/module.h"
#include "core/base/cgroup.h"

#ifdef FERRULE_WITH_METAL
#include "metal/system.h"
#endif

namespace ferrule::python {
namespace {

#ifndef FERRULE_WITH_METAL
[[noreturn]] void refuse_metal() {
#ifdef __APPLE__
  fail(Errc::Unavailable,
       "ferrule was built with an SDK older than macOS 14's, and so without Metal; update Xcode or "
       "the command line tools, and install ferrule again");
#else
  fail(Errc::Unavailable, "Metal needs macOS 14 or later on Apple silicon, and this is not a Mac");
#endif
}
#endif

// Each name in TRAITS, of ferrule/_compile/traits.py, needs a line here.
std::shared_ptr<Backend> open_backend(const std::string& name, int ordinal,
                                      [[maybe_unused]] const std::string& path) {
  if (name == "cpu") return open_cpu(ordinal);
  if (name == "cuda") return open_cuda(ordinal);
  if (name == "metal") {
#ifdef FERRULE_WITH_METAL
    return open_metal(ordinal, path);
#else
    refuse_metal();
#endif
  }
  fail(Errc::Unavailable, "the native module has no backend '", name, "'");
}

// The fields of metal::System.
std::tuple<std::string, std::vector<std::string>> metal_system() {
  refuse_if_forked();
#ifdef FERRULE_WITH_METAL
  const metal::System system = metal::describe_system();
  return {system.identity, system.paths};
#else
  refuse_metal();
#endif
}

void init_device(PyDevice* self, const std::string& backend, int ordinal, nb::handle barriers,
                 uint64_t shuffle_seed, const std::string& path) {
  refuse_if_forked();
  const DeviceOptions options{to_barriers(barriers).value_or(Barriers::Auto), shuffle_seed};
  if (options.barriers == Barriers::Explicit) {
    fail(Errc::Dispatch,
         "barriers='explicit' is for a Binder scope only; use 'auto' or 'always' here");
  }
  std::shared_ptr<Device> device;
  PythonWaiter().unlocked(
      [&] { device = Device::open(open_backend(backend, ordinal, path), options); });
  new (self) PyDevice{{}, std::move(device)};
}

// The timings that one `dev.profile()` block collects.
struct Samples {
  std::shared_ptr<Profile> profile = std::make_shared<Profile>();
};

nb::list samples(const Samples& self) {
  nb::list list;
  for (const auto& [name, submission, level, interval, annotation] : self.profile->samples()) {
    list.append(nb::make_tuple(name, submission, level, interval.begin, interval.end) +
                to_python(annotation));
  }
  return list;
}

void bind_reports(nb::module_& module) {
  nb::class_<DeviceInfo>(module, "DeviceInfo")
      .def_ro("name", &DeviceInfo::name)
      .def_ro("target", &DeviceInfo::target)
      .def_ro("dlpack_type", &DeviceInfo::dlpack_type)
      .def_ro("ordinal", &DeviceInfo::ordinal)
      .def_ro("stream", &DeviceInfo::stream)
      .def_ro("driver_version", &DeviceInfo::driver_version)
      .def_prop_ro("limits", [](const DeviceInfo& info) {
        // In the order of ferrule.Limits's fields.
        const Limits& l = info.limits;
        const auto three = [](const Dim3& d) { return std::tuple(d[0], d[1], d[2]); };
        return std::tuple(l.max_buffer_bytes, l.max_threads_per_group, three(l.max_group_size),
                          three(l.max_groups), l.max_threadgroup_memory, l.compute_units, kMaxSlots,
                          kMaxConstantBytes, kMaxInlineBytes, kMaxCommands);
      });
  nb::class_<Samples>(module, "Samples")
      .def(nb::init<>())
      .def("all", samples, nb::sig("def all(self) -> list[tuple[typing.Any, ...]]"));
}

void bind_device(nb::class_<PyDevice>& device) {
  device
      .def("__init__", init_device, "backend"_a, "ordinal"_a, "barriers"_a.none(), "shuffle_seed"_a,
           "path"_a)
      .def(
          "command_buffer",
          [](nb::handle self, nb::handle barriers) {
            return new PyCommandBuffer(self, to_barriers(barriers));
          },
          "barriers"_a = nb::none(),
          nb::sig("def command_buffer(self, barriers: typing.Literal['auto', 'always'] | None = "
                  "None) -> ferrule.CommandBuffer"),
          help::device::kCommandBuffer)
      .def(
          "event", [](PyDevice& self) { return PyEvent{self.core, self.core->event()}; },
          help::device::kEvent)
      .def(
          "synchronize",
          [](PyDevice& self, nb::handle timeout) {
            PythonWaiter waiter(timeout);
            if (self.core->synchronize(waiter)) return;
            raise(call_hook("timeout_error", timeout,
                            nb::str(self.core->queue().obstacle().value_or("").c_str())));
          },
          "timeout"_a = nb::none(),
          nb::sig("def synchronize(self, timeout: float | None = None) -> None"),
          help::device::kSynchronize)
      .def(
          "close",
          [](PyDevice& self) {
            PythonWaiter waiter;
            self.core->close(waiter);
          },
          help::device::kClose)
      .def(
          "empty_cache",
          [](PyDevice& self) {
            PythonWaiter waiter;
            self.core->empty_cache(waiter);
          },
          help::device::kEmptyCache)
      .def_prop_ro("_id", [](const PyDevice& self) { return self.core->id(); })
      .def_prop_ro("_info", [](const PyDevice& self) { return self.core->info(); })
      .def_prop_ro("_closed",
                   [](const PyDevice& self) { return forked || self.core->queue().is_closed(); })
      .def("_check", [](const PyDevice& self) { self.core->check_usable(); })
      .def("_counts",
           [](const PyDevice& self) {
             const Device::Stats stats = self.core->stats();
             return std::tuple(stats.dispatches, stats.barriers, stats.submissions,
                               stats.bytes_in_use, stats.bytes_pooled);
           })
      .def(
          "_order_with",
          [](PyDevice& self, std::optional<uintptr_t> stream) {
            return self.core->order_with(stream);
          },
          "stream"_a.none())
      .def(
          "_set_profile",
          [](PyDevice& self, const Samples* into) {
            self.core->set_profile(into ? into->profile : nullptr);
          },
          "samples"_a.none())
      .def("_drain", [](PyDevice& self) {
        PythonWaiter waiter;
        self.core->queue().wait_for_running(waiter);
      });
}

// Makes help() and repr() name the public classes as users import them. stubgen leaves out a class
// that reports another module, so this is skipped under stubgen, which sets NB_STUBGEN.
void set_public_module(nb::module_& module) {
  if (std::getenv("NB_STUBGEN")) return;
  for (const char* name :
       {"ArgumentTable", "Binder", "CommandBuffer", "Deferred", "Event", "IndirectCommandBuffer",
        "Param", "Pending", "Read", "Same", "Submitted", "Tape", "Write"}) {
    module.attr(name).attr("__module__") = "ferrule";
  }
}

}  // namespace
}  // namespace ferrule::python

NB_MODULE(_core, module) {
  using namespace ferrule::python;
  // Objects that daemon threads or DLPack consumers still hold at exit are not leaks.
  nb::set_leak_warnings(false);
  nb::class_<PyDevice> device(module, "Device");
  bind_interpreter(module);
  bind_reports(module);
  bind_descriptions(device);
  bind_pipelines(module);
  bind_memory(module);
  bind_dlpack(module);
  bind_arguments(module);
  bind_completion(module);
  nb::class_<PyCommandBuffer> commands = bind_commands(module);
  bind_copies(commands);
  bind_op_plans(module);
  bind_torch_device(module);
  bind_torch_replays(module);
  bind_device(device);
  bind_binder(module, device, commands);
  set_public_module(module);
  module.def("_mock_cgroups", ferrule::Cgroups::mock, "root"_a);
  module.def("metal_system", metal_system);
#ifdef FERRULE_WITH_METAL
  module.def("_metal_trial", ferrule::metal::run_trial, nb::call_guard<nb::gil_scoped_release>());
  module.def("_metal_trust_icbs", ferrule::metal::trust_icbs);
  module.def("_metal_probe", ferrule::metal::probe, nb::call_guard<nb::gil_scoped_release>());
#endif
}
