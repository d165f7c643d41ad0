// From a Python kernel and its arguments to the core's Pipeline, compiled if need be.
// ferrule/_runtime/pipelines.py describes the path. `subject` is a kernel, a Program or a Pipeline.
#pragma once

#include "bindings/arguments.h"

namespace ferrule::python {

// The pipeline for a dispatch with these arguments or, if there are none, for contiguous ones. It
// may run Python code, so the caller must own what `arguments` point to.
const Pipeline& find_pipeline(nb::handle device, nb::handle subject,
                              std::span<const Argument> arguments = {});

// `find_pipeline` for the `arguments` that borrow from the list `args`. `recent` may be null.
const Pipeline& bind_pipeline(nb::handle device, nb::handle subject, nb::handle args,
                              Arguments& arguments, RecentPipelines* recent);

// The same two, behind the command buffer's cache.

inline const Pipeline& find_pipeline(PyCommandBuffer& commands, nb::handle subject) {
  if (const Pipeline* recent = commands.recent.find(subject)) return *recent;
  const Pipeline& found = find_pipeline(commands.device, subject);
  commands.recent.remember(subject, found);
  return found;
}

inline const Pipeline& bind_pipeline(PyCommandBuffer& commands, nb::handle subject, nb::handle args,
                                     Arguments& arguments) {
  const Pipeline* recent = arguments.are_contiguous() ? commands.recent.find(subject) : nullptr;
  return recent ? *recent
                : bind_pipeline(commands.device, subject, args, arguments, &commands.recent);
}

}  // namespace ferrule::python
