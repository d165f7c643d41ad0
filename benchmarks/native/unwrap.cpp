// The least that a dispatch could cost: a call of the same shape that only unwraps its arguments.
#include <nanobind/nanobind.h>

namespace nb = nanobind;

namespace {

struct Handle {
  long number = 1;
};

struct Sink {
  long total = 0;

  void dispatch(const Handle& kernel, const nb::list& args, long threads) {
    total += kernel.number + threads;
    for (nb::handle argument : args) total += nb::cast<const Handle&>(argument).number;
  }
};

}  // namespace

NB_MODULE(unwrap, module) {
  nb::class_<Handle>(module, "Handle").def(nb::init<>());
  nb::class_<Sink>(module, "Sink").def(nb::init<>()).def("dispatch", &Sink::dispatch);
}
