// The native parts of the Python objects that more than one file takes as arguments.
#pragma once

#include "bindings/interpreter.h"
#include "core/api/binder.h"

namespace ferrule::python {

// The base of ferrule.Device.
struct PyDevice : RunsReleases {
  std::shared_ptr<Device> core;
};

// The base of ferrule.Tensor and ferrule.Buffer.
struct PyView : RunsReleases, View {
  explicit PyView(View view) : View(std::move(view)) {}
};

// The base of ferrule.Pipeline.
struct PyPipeline {
  std::shared_ptr<Device> device;
  const Pipeline* core;
};

// fr.Read, fr.Write or fr.Same.
struct Qualified {
  nb::object target;
  Argument argument;
};

struct PyTable : RunsReleases {
  std::shared_ptr<const PrebuiltTable> core;
};

struct PyEvent {
  std::shared_ptr<Device> device;
  EventRef core;
};

// Finds the pipeline of a kernel, a Program or a Pipeline, compiling it if need be.
const Pipeline& find_pipeline(nb::handle device, nb::handle subject);

struct PyCommandBuffer : RunsReleases {
  PyCommandBuffer(nb::handle owner, std::optional<Barriers> mode)
      : device(nb::borrow(owner)), core(nb::cast<PyDevice&>(owner).core, mode) {}

  // A loop uses few kernels, so most lookups end here without touching a dictionary.
  const Pipeline& pipeline(nb::handle subject) {
    Known& known = recent[(reinterpret_cast<uintptr_t>(subject.ptr()) * 0x9E3779B97F4A7C15) >> 60];
    if (!known.subject.is(subject)) {
      const Pipeline& found = find_pipeline(device, subject);
      const Known evicted = std::exchange(known, {nb::borrow(subject), &found});
      return found;
    }
    return *known.pipeline;
  }

  struct Known {
    nb::object subject;
    const Pipeline* pipeline;
  };

  nb::object device;
  CommandBuffer core;
  Known recent[16];
};

// Set when the class is bound. Comparing types directly is several times quicker than a cast.
template <class T>
inline PyTypeObject* python_type = nullptr;

template <class Class>
Class&& remembered(Class&& bound) {
  python_type<typename std::decay_t<Class>::Type> = reinterpret_cast<PyTypeObject*>(bound.ptr());
  return std::forward<Class>(bound);
}

// Shows the collector the objects that a T holds. They may lead back to it: a user can keep it on
// its device, and an exception has its frames.
template <class T, nb::object T::*... members>
nb::type_slots holding() {
  const traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const auto member : {members...}) Py_VISIT((nb::inst_ptr<T>(self)->*member).ptr());
    return 0;
  };
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {}};
  return nb::type_slots(slots);
}

// Null unless `object` is an initialised T.
template <class T>
T* as(nb::handle object) {
  const bool is_one = PyType_IsSubtype(Py_TYPE(object.ptr()), python_type<T>);
  return is_one && nb::inst_ready(object) ? nb::inst_ptr<T>(object) : nullptr;
}

template <class T>
T& expect(nb::handle object, const char* what, const char* expected) {
  T* const found = as<T>(object);
  if (!found) refuse_type(what, expected, object);
  return *found;
}

inline const View& to_view(nb::handle object, const char* what) {
  return expect<PyView>(object, what, "a Tensor or a Buffer");
}

void bind_arguments(nb::module_& module);
void bind_pipelines(nb::module_& module, nb::class_<PyDevice>& device);
void bind_memory(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_completion(nb::module_& module);
nb::class_<PyCommandBuffer> bind_commands(nb::module_& module);
void bind_binder(nb::module_& module, nb::class_<PyDevice>& device,
                 nb::class_<PyCommandBuffer>& commands);

}  // namespace ferrule::python
