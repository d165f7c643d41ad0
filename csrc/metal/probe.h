// Experiments on what Apple's documents leave open, for `python -m ferrule selftest`.
//
// The backend relies on none of the answers. A probe deliberately does what the backend avoids, and
// may fault the GPU or abort, so run each probe in a process of its own.
#pragma once

#include <string>

namespace ferrule::metal {

// Runs the probe that `question` names, and returns what it observed, as a sentence. `seconds`
// bounds the probes that wait or spin. Throws Unavailable for an unknown name, or without Metal 4.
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
