// The C++ structs behind the Python classes that several binding files use, and fast casts to them.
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
  PyView(const PyView&) = default;
  PyView(PyView&&) = default;
  ~PyView() { drop_before_releases(std::move(buffer)); }
};

// The base of ferrule.Pipeline.
struct PyPipeline {
  std::shared_ptr<Device> device;
  const Pipeline* core;
};

// The base of fr.Read, fr.Write and fr.Same: an argument with a byte offset.
struct Qualified {
  nb::object target;  // keeps alive the tensor that `argument` points to; null for fr.Same
  Argument argument;
};

// ferrule.ArgumentTable.
struct PyTable : RunsReleases {
  std::shared_ptr<const PrebuiltTable> core;
};

struct PyEvent {
  std::shared_ptr<Device> device;
  EventRef core;
};

// A direct-mapped cache of the pipelines that kernels have for contiguous arguments. A loop uses
// few kernels, so most dispatches hit.
class RecentPipelines {
 public:
  const Pipeline* find(nb::handle subject) {
    const Entry& entry = entry_for(subject);
    return entry.subject.is(subject) ? entry.pipeline : nullptr;
  }
  // Dropping the evicted kernel may run Python code, so the entry is replaced first.
  void remember(nb::handle subject, const Pipeline& pipeline) {
    const Entry evicted = std::exchange(entry_for(subject), {nb::borrow(subject), &pipeline});
  }

 private:
  struct Entry {
    nb::object subject;  // a strong reference, so that no other kernel can reuse its address
    const Pipeline* pipeline;
  };

  // Fibonacci hashing: the product's top four bits choose one of the 16 entries.
  Entry& entry_for(nb::handle subject) {
    return entries_[(reinterpret_cast<uintptr_t>(subject.ptr()) * 0x9E3779B97F4A7C15) >> 60];
  }

  Entry entries_[16];
};

struct PyCommandBuffer : RunsReleases {
  PyCommandBuffer(nb::handle owner, std::optional<Barriers> mode)
      : device(nb::borrow(owner)), core(nb::cast<PyDevice&>(owner).core, mode) {}

  // Throws if the command buffer is closed, or is inside a Binder's scope.
  void check_open() { core.recorder(); }

  nb::object device;
  CommandBuffer core;
  RecentPipelines recent;
};

// The Python class that T is bound as. `as<T>` tests against it, which is several times quicker
// than nb::cast.
template <class T>
inline PyTypeObject* python_type = nullptr;

// Sets `python_type` from an nb::class_, and returns the class. `as<T>` needs this for its T.
template <class Class>
Class&& with_cached_type(Class&& bound) {
  python_type<typename std::decay_t<Class>::Type> = reinterpret_cast<PyTypeObject*>(bound.ptr());
  return std::forward<Class>(bound);
}

// A tp_traverse slot that shows these members of T to the garbage collector, so that it can free
// reference cycles through them: a user may store a tape on its own device, and a Binder's stored
// exception has a traceback whose frames refer to the Binder.
template <class T, nb::object T::*... members>
nb::type_slots gc_visits() {
  const traverseproc traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const auto member : {members...}) Py_VISIT((nb::inst_ptr<T>(self)->*member).ptr());
    return 0;
  };
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {}};
  return nb::type_slots(slots);
}

// The T inside `object`, or null if `object` is of another class or its `__init__` has not run.
template <class T>
T* as(nb::handle object) {
  const bool is_instance = PyType_IsSubtype(Py_TYPE(object.ptr()), python_type<T>);
  return is_instance && nb::inst_ready(object) ? nb::inst_ptr<T>(object) : nullptr;
}

// Like `as`, but raises TypeError instead of returning null.
template <class T>
T& expect(nb::handle object, const char* what, const char* expected) {
  T* const found = as<T>(object);
  if (!found) refuse_type(what, expected, object);
  return *found;
}

inline const View& to_view(nb::handle object, const char* what) {
  return expect<PyView>(object, what, "a Tensor or a Buffer");
}

// A str in UTF-8. Lone surrogates are escaped: Python uses them for the bytes of a file name that
// are not UTF-8.
inline std::string to_utf8(nb::handle text) {
  const nb::bytes utf8(text.attr("encode")("utf-8", "backslashreplace"));
  return {utf8.c_str(), utf8.size()};
}

// (op, shapes, label), each a str or None.
inline nb::tuple to_python(const Annotation& annotation) {
  const auto text = [](const std::string* given) -> nb::object {
    if (!given) return nb::none();
    return nb::str(given->data(), given->size());
  };
  const OpCall* op = annotation.op.get();
  return nb::make_tuple(text(op ? &op->name : nullptr), text(op ? &op->shapes : nullptr),
                        text(annotation.label.get()));
}

void bind_arguments(nb::module_& module);
void bind_descriptions(nb::class_<PyDevice>& device);
void bind_pipelines(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_copies(nb::class_<PyCommandBuffer>& commands);
void bind_op_plans(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_torch_device(nb::module_& module);
void bind_torch_replays(nb::module_& module);
void bind_completion(nb::module_& module);
nb::class_<PyCommandBuffer> bind_commands(nb::module_& module);
void bind_binder(nb::module_& module, nb::class_<PyDevice>& device,
                 nb::class_<PyCommandBuffer>& commands);

}  // namespace ferrule::python
