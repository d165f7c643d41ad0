// Experiments on what Apple's documents leave open, for `python -m ferrule selftest`.
//
// The backend relies on none of the answers. A probe does on purpose what the backend avoids, and
// may fault the GPU or abort, so each belongs in a process of its own.
#pragma once

#include <string>

namespace ferrule::metal {

// Returns what was seen, as a sentence. `seconds` bounds the probes that wait or spin.
//
//   failed_commit   Does the queue signal, and take more work, after a commit that failed?
//   queue_wait      Does work survive a wait on the queue for an event that the host raises late?
//   watchdog        How long may one dispatch run?
//   odd_blits       Do copies and fills work at any offset and size?
//   icbs            Do indirect command buffers with their own buffers match direct dispatch?
//   icb_table       Does an argument table override those buffers?
//   icb_offset      Does an ICB keep an offset above 4 GiB?
//   icb_residency   Must a pipeline that only an ICB names be resident?
//   tensor_residency  Must a tensor over a resident buffer be resident too?
//   archive         How much compile time does a pipeline archive save?
std::string probe(const std::string& question, double seconds);

}  // namespace ferrule::metal
