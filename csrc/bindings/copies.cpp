// CommandBuffer.copy and fill. A strided view needs a kernel, which ferrule/_runtime/copies.py
// picks.
#include "bindings/help/commands.h"
#include "bindings/help/types.h"
#include "bindings/pipelines.h"

namespace ferrule::python {
namespace {

// The plans below are (kernel, groups, views...). Planning and compiling run Python code, which may
// close the command buffer, so `recorder()` is called again after them.

void copy(PyCommandBuffer& self, nb::handle src, nb::handle dst) {
  const View &source = to_view(src, "src"), &destination = to_view(dst, "dst");
  if (!source.strides && !destination.strides) {
    return self.core.recorder().copy(source, destination);
  }
  self.core.recorder().check_copy(source, destination);
  const nb::tuple plan(call(self.device.attr("_plan_copy"), src, dst));
  const View &from = to_view(plan[2], "src"), &to = to_view(plan[3], "dst");
  if (plan[0].is_none()) return self.core.recorder().copy(from, to);
  const Pipeline& kernel =
      find_pipeline(self.device, plan[0], std::array{Argument::of(from), Argument::of(to)});
  const Grid grid = to_grid(Grid::Unit::Groups, plan[1], nb::none());
  self.core.recorder().copy(kernel, from, to, grid);
}

void fill(PyCommandBuffer& self, nb::handle target, nb::handle value) {
  const Number number = to_number(value, "a fill value");
  const View& view = to_view(target, "t");
  if (!view.strides) return self.core.recorder().fill(view, number);
  const Word bits = self.core.recorder().check_fill(view, number);
  // If the view has no gaps, the order of its elements does not matter.
  if (!view.footprint) return self.core.recorder().fill({view, view.dtype, {}}, number);
  const nb::tuple plan(call(self.device.attr("_plan_fill"), target));
  const std::array arguments{Argument::of(to_view(plan[2], "t")),
                             Argument::of(Number::of(Wide(bits)))};
  const Pipeline& kernel = find_pipeline(self.device, plan[0], arguments);
  const Grid grid = to_grid(Grid::Unit::Groups, plan[1], nb::none());
  self.core.recorder().dispatch(kernel, arguments, grid, {});
}

}  // namespace

void bind_copies(nb::class_<PyCommandBuffer>& commands) {
  commands
      .def("copy", copy, "src"_a, "dst"_a,
           nb::sig("def copy(self, src: " FR_MEMORY ", dst: " FR_MEMORY ") -> None"),
           help::commands::kCopy)
      .def("fill", fill, "t"_a, "value"_a,
           nb::sig("def fill(self, t: " FR_MEMORY ", value: " FR_NUMBER ") -> None"),
           help::commands::kFill);
}

}  // namespace ferrule::python
