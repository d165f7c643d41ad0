#include "bindings/printing.h"

#include "bindings/interpreter.h"
#include "core/base/process.h"
#include "core/queue/printouts.h"

namespace ferrule::python {
namespace {

bool printer_started = false;  // guarded by the GIL

// Builds the arguments of `Printout` in ferrule/_runtime/printing.py.
void write_printout(const Printout& printout) {
  nb::dict formats;
  for (const auto& [header, format] : printout.formats) {
    formats[nb::int_(header)] =
        nb::make_tuple(nb::bytes(format.text.data(), format.text.size()),
                       nb::bytes(format.dtypes.data(), format.dtypes.size()));
  }
  const nb::bytes records(printout.records.data(), printout.records.size() * sizeof(Word));
  call_hook("write_printout",
            nb::make_tuple(records, formats, printout.dropped, PrintLog::kCapacity * sizeof(Word),
                           printout.overwritten));
}

void write_until(uint64_t count) {
  try {
    PythonWaiter waiter;
    Printouts::flush(count, waiter);
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("writing what a kernel printed");
  }
}

// The body of the printer thread. At exit it leaves the writing to the exit handler: a daemon
// thread that is stopped inside sys.stdout would keep the stream's lock.
void run_printer() {
  PythonWaiter waiter;
  while (true) {
    uint64_t count = 0;
    waiter.unlocked([&] { count = Printouts::of_process().await_unclaimed(); });
    if (is_exiting()) return;
    write_until(count);
  }
}

}  // namespace

void bind_printing() { Printouts::of_process().set_writer(write_printout); }

void write_printouts() {
  if (Printouts::are_expected()) write_until(Printouts::kAll);
}

void start_printer_if_needed() noexcept {
  if (!Printouts::are_expected() || printer_started || forked || is_exiting()) return;
  printer_started = true;  // set first, since starting a thread releases the GIL
  const nb::error_scope keep_pending_exception;
  try {
    call_hook("start_thread", nb::str("ferrule-printer"), nb::cpp_function(run_printer));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("starting the thread that writes what kernels print");
  }
}

}  // namespace ferrule::python
