// The stand-in's settings and counters. METAL_SIM="name=value,..." sets values at start-up.
//
// Settings (default)
//   seed (1)               seeds the order in which commands and threads run
//   hold (0)               while 1, committed work waits, and is then all shuffled together
//   feedback_delay_us (0)  feedback comes at least this long after the work
//   fail_commit (0)        the n-th commit from now runs nothing and reports `failure_code`
//   failure_code (1)
//   watchdog (0)           unless 0, a command buffer with more products than this times out
//   sample_groups (0)      1: only a dispatch's first and last threadgroups run, and each of the
//                          others counts as many products as the busier of those
//   broken_metal4 (0), broken_classic (0)  1: that path's dispatches silently do nothing
//   signal_after_failure (0)  whether a queue still signals events once a commit has failed
//   refuse_object (0)      the n-th object that a device or command buffer is asked for is nil
//   lenient (0)            where Apple's documents are silent, 0 assumes the worst and 1 the best:
//                          blits of any size, indirect command buffers (ICBs) that keep their
//                          buffers and 64-bit offsets, no residency for pipelines and tensors
//   subnormals (0)         keeps subnormal f32 values, which Apple's GPUs may flush to zero
//   broken_icbs (0)        what an ICB silently gets wrong: 1 runs nothing, 2 ignores barriers
//   icb_max_threads (1024) the largest group of a pipeline that supports ICBs
//   macos (2700)           100 times the major version, plus the minor
//   has_gpu (1), has_compiler (1), unified_memory (1), simd_width (32), memory_mib (16384)
//   has_metal4 (1)         0: as a virtual GPU, which also has no residency sets
//   gpu_cores (8)          0: the I/O Registry has no GPU, as in a virtual machine
//   read_only_pages (1)    whether a no-copy buffer may wrap read-only pages
//   tensor_ops (1)         0: matmul2d does not compile; 2: it gives wrong sums; 3: the lanes
//                          of its cooperative tensors have another layout
//   matrix_layout (0)      1: the lanes of a simdgroup_matrix have another layout
//
// Counters
//   live_objects, commits, residency_commits, address_binds, table_sets, pipeline_sets,
//   queue_barriers, encoder_barriers, blits, dispatches, icb_commands, icb_optimizes,
//   allocators, fence_waits
//   alias_barriers: barriers with MTL4VisibilityOptionResourceAlias
//   cold_commits: commits whose residency set has gained members since its last requestResidency
//   products: the multiply-adds of matrix instructions
//   most_products: the most in one command buffer; set it to 0 to start again
//   repeated_calls: calls that set an address, table, pipeline or length to its current value
#pragma once

#pragma GCC visibility push(default)
extern "C" {
long metal_sim_get(const char* name);
void metal_sim_set(const char* name, long value);
// `condition` is the text of a version check, such as "macOS 26.4, *".
bool metal_sim_available(const char* condition);
}
#pragma GCC visibility pop
