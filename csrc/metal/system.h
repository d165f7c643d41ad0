// What Python asks about a Mac's Metal, with no device open.
//
// The backend has two paths, which share memory, kernels and the order of encoding:
//   "4"        Metal 4, in metal4/. It needs macOS 26, its SDK, and a GPU that is not virtual.
//   "classic"  MTLCommandQueue and language 3.1, in classic/. It needs macOS 14.
#pragma once

#include <string>
#include <vector>

namespace ferrule::metal {

struct System {
  std::string identity;  // the GPU and the build of macOS, on which a trial's verdict rests
  std::vector<std::string> paths;  // those that this Mac claims to have, best first; never empty
};

// Throws Unavailable, with the reason, if this Mac has no path.
System describe_system();

// Runs the trial of trial.h on a backend of its own. `subject` is a path, or "icbs" for Metal 4's
// indirect command buffers. Returns whether the result is right. Throws if the backend cannot
// start, faults, or gives no result in 30 seconds.
bool run_trial(const std::string& subject);

// Whether Metal 4 builds indirect command buffers from now on, on any device. Until this says so,
// their commands are dispatched directly.
void trust_icbs(bool trusted);

// Runs an experiment on what Apple's documents leave open about Metal 4, for `ferrule selftest`,
// and returns what it observed, as a sentence. `seconds` bounds the probes that wait or spin.
// Throws Unavailable for an unknown `question`, or without Metal 4.
//
// The backend relies on none of the answers. A probe deliberately does what the backend avoids, and
// may fault the GPU or abort, so run each probe in a process of its own.
//
//   failed_commit   After a failed commit, does the queue signal its event and take more work?
//   queue_wait      Does the queue time out while it waits for an event that is signalled late?
//   watchdog        How long may one dispatch run?
//   odd_blits       Do copies and fills work at any offset and size?
//   icbs            Do indirect command buffers (ICBs) match direct dispatch?
//   icb_table       Does an argument table override the buffers bound in an ICB?
//   icb_offset      Does an ICB keep an offset above 4 GiB?
//   icb_residency   Must a pipeline that only an ICB names be resident?
//   tensor_residency  Must a tensor over a resident buffer be resident too?
//   archive         How much compile time does a pipeline archive save?
std::string probe(const std::string& question, double seconds);

}  // namespace ferrule::metal
