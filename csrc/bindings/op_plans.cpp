// Records the dispatches that an op has planned.
#include "bindings/objects.h"

namespace ferrule::python {

void bind_op_plans(nb::module_&) {}

}  // namespace ferrule::python
