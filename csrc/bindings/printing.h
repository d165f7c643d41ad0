// Writes what kernels print to sys.stdout. core/queue/printouts.h says which thread does, and when.
#pragma once

namespace ferrule::python {

// Makes Python the writer of the process's printouts.
void bind_printing();

// Writes what ended work has printed, for a task thread. An exception goes to sys.unraisablehook.
void write_printouts();

// Starts the daemon thread that writes what nobody waits for, once work that prints has been
// submitted. Needs the GIL. If the thread cannot start, waits and the exit handler still write.
void start_printer_if_needed() noexcept;

}  // namespace ferrule::python
