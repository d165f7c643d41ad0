// How tests steer and watch the stand-in. METAL_SIM="name=value,..." sets values at start-up.
//
// Settings (default)
//   seed (1)               of the order in which commands and threads run
//   hold (0)               while 1, committed work waits, and then runs as one shuffled window
//   feedback_delay_us (0)  feedback comes at least this long after the work
//   fail_commit (0)        the n-th commit from now runs nothing and reports `failure_code`
//   failure_code (1)
//   signal_after_failure (0)  whether a queue still signals events once a commit has failed
//   refuse_object (0)      the n-th object that a device or command buffer is asked for is nil
//   lenient (0)            gives each open question the kind answer: blits of any size, ICBs that
//   keep
//                          their buffers and 64-bit offsets, no residency for pipelines and tensors
//   subnormals (0)         keeps subnormal f32 values, which Apple's GPUs take for zero
//   broken_icbs (0)        what an ICB silently gets wrong: 1 runs nothing, 2 ignores barriers
//   icb_max_threads (1024) the largest group of a pipeline that supports ICBs
//   macos (2700)           100 times the major version, plus the minor
//   has_gpu (1), has_metal4 (1), simd_width (32), memory_mib (16384)
//   read_only_pages (1)    whether a buffer may wrap them
//   tensor_ops (1)         0: matmul2d does not compile; 2: it gives wrong sums
//
// Counters
//   live_objects, commits, residency_commits, address_binds, table_sets, pipeline_sets,
//   queue_barriers, encoder_barriers, blits, dispatches, icb_commands, icb_optimizes
//   repeated_calls: those that set an address, table, pipeline or length to what it already was
#pragma once

#pragma GCC visibility push(default)
extern "C" {
long metal_sim_get(const char* name);
void metal_sim_set(const char* name, long value);
// `condition` is the text of a version check, such as "macOS 26.4, *".
bool metal_sim_available(const char* condition);
}
#pragma GCC visibility pop
