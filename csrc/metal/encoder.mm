#include "metal/encoder.h"

#include <algorithm>

#include "metal/kernel.h"
#include "metal/shared_report.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

namespace {

constexpr uint64_t kBuiltinGroup = 256;
constexpr uint64_t kMaxBuiltinThreads = 1 << 20;
constexpr size_t kBuiltinBytes = ConstantWriter::footprint(sizeof(BuiltinArgs));
// The fault record, and the three commands of `collect_report`.
constexpr size_t kFixedBytes = ConstantWriter::footprint(sizeof(Fault)) + 3 * kBuiltinBytes;
constexpr Fault kNoFault{};

// Adds what a batch needs. An ICB's range is a batch within another.
void add_needs(Encoder::Needs& needs, const Submission& submission, const WorkLimit& limit) {
  if (const Replay* replay = Replay::of(submission); replay && replay->is_indirect) {
    needs.work += replay->work;
    needs.shares_fault |= replay->may_fault;
    return;
  }
  const Batch& batch = *submission.batch;
  for (const Command& command : batch.commands) {
    if (command.kind == Command::Kind::Indirect) {
      add_needs(needs, batch.indirect[command.first_word], limit);
      continue;
    }
    const double work = limit.of(batch, command, submission.block(command));
    needs.work += work;
    if (command.pipeline) {
      const size_t each = ConstantWriter::footprint(command.pipeline->signature);
      limit.for_each_slice(command, submission.args<Launch>(command), work,
                           [&](const Slice&, double) { needs.constant_bytes += each; });
    } else {
      const uint64_t nbytes = batch.ranges[batch.bindings_of(command)[0].range].nbytes;
      limit.for_each_run(
          nbytes, work, [&](uint64_t, uint64_t, double) { needs.constant_bytes += kBuiltinBytes; });
    }
  }
}

double work_of(const Submission& submission, const Command& command, const WorkLimit& limit) {
  const Batch& batch = *submission.batch;
  if (command.kind == Command::Kind::Indirect) {
    return Encoder::Needs::of(batch.indirect[command.first_word], limit).work;
  }
  return limit.of(batch, command, submission.block(command));
}

}  // namespace

Encoder::Needs Encoder::Needs::of(const Submission& submission, const WorkLimit& limit) {
  // If any kernel writes the shared fault record, all must, so that the earliest fault is kept.
  Needs needs{.constant_bytes = kFixedBytes, .shares_fault = submission.batch->prints};
  add_needs(needs, submission, limit);
  return needs;
}

Encoder::Encoder(const Context& context)
    : context_(context),
      constants_(*context.resources.constants),
      own_fault_(constants_.push(&kNoFault, sizeof kNoFault)),
      fault_(context.needs.shares_fault ? Location::start_of(context.shared_report) : own_fault_),
      is_long_(context.needs.work > context.limit.most()) {}

void Encoder::encode(const Submission& submission) {
  try {
    open();
    if (submission.timings) {
      run_timed(submission);
    } else {
      run_levels(submission);
    }
    if (context_.needs.shares_fault) {
      timing_ ? cut() : barrier();
      timing_ = nullptr;
      collect_report();
    }
    commit(context_.timeline.expect(context_.serial, true, timing_));
  } catch (const std::exception& error) {
    if (!has_committed_) throw;
    context_.timeline.abandon(
        concat("submission ", context_.serial, " stopped part of the way: ", error.what()));
  }
}

// Command buffers

void Encoder::open() {
  begin();
  bound_ = {};
  spent_ = 0;
  declare(*fault_.memory, true);
}

void Encoder::cut() {
  commit(context_.timeline.expect(context_.serial, false, timing_));
  has_committed_ = true;
  open();
}

bool Encoder::make_room(double work) {
  if (spent_ == 0 || spent_ + work <= context_.limit.most()) return false;
  cut();
  return true;
}

void Encoder::spend(double work) {
  if (!is_long_) return;
  make_room(work);
  spent_ += work;
}

// Commands

void Encoder::run_levels(const Submission& submission) {
  const Batch& batch = *submission.batch;
  for (auto first = batch.order.begin(); first != batch.order.end();) {
    const auto last = std::find_if(first, batch.order.end(), [&](uint32_t index) {
      return batch.commands[index].level != batch.commands[*first].level;
    });
    double work = 0;
    for (auto at = first; is_long_ && at != last; ++at) {
      work += work_of(submission, batch.commands[*at], context_.limit);
    }
    if (!make_room(work) && first != batch.order.begin()) barrier();
    while (first != last) run(submission, *first++);
  }
}

void Encoder::run_timed(const Submission& submission) {
  for (const uint32_t index : submission.batch->order) {
    if (timing_) cut();
    timing_ = &submission.timings[index];
    run(submission, index);
  }
}

void Encoder::run(const Submission& submission, uint32_t index) {
  const Batch& batch = *submission.batch;
  const Command& command = batch.commands[index];
  const WorkLimit& limit = context_.limit;
  const double work = is_long_ ? work_of(submission, command, limit) : 0;
  const auto at = [&](size_t binding, uint64_t address) {
    return Location{&batch.ranges[batch.bindings_of(command)[binding].range].buffer->memory,
                    address};
  };
  switch (command.kind) {
    case Command::Kind::Dispatch: {
      const Launch& launch = submission.args<Launch>(command);
      // An empty command buffer might report no times.
      if (launch.empty() && timing_) run_builtin(context_.builtins.idle, {});
      if (launch.empty()) return;
      return limit.for_each_slice(command, launch, work, [&](const Slice& slice, double share) {
        spend(share);
        dispatch(submission, index, slice);
      });
    }
    case Command::Kind::Copy: {
      const CopyArgs& args = submission.args<CopyArgs>(command);
      return limit.for_each_run(args.nbytes, work, [&](uint64_t offset, uint64_t n, double share) {
        spend(share);
        copy(at(0, args.source) + offset, at(1, args.destination) + offset, n);
      });
    }
    case Command::Kind::Fill: {
      const FillArgs& args = submission.args<FillArgs>(command);
      return limit.for_each_run(args.nbytes, work, [&](uint64_t offset, uint64_t n, double share) {
        spend(share);
        fill(at(0, args.destination) + offset, n, args.pattern, args.width);
      });
    }
    case Command::Kind::Indirect: return run_indirect(batch.indirect[command.first_word]);
  }
}

void Encoder::run_indirect(const Submission& range) {
  Replay* replay = Replay::of(range);
  if (!replay || !replay->is_indirect) return run_levels(range);
  spend(replay->work);
  execute(*replay);
}

void Encoder::dispatch(const Submission& submission, uint32_t index, const Slice& slice) {
  const Batch& batch = *submission.batch;
  const Command& command = batch.commands[index];
  const Signature& signature = command.pipeline->signature;
  const Word* block = submission.block(command);
  const Replay* replay = Replay::of(submission);
  if (!replay || !bind_prepared(*replay, index)) {
    const Location copy = constants_.push_block(signature, block, slice, fault_.address);
    for_each_slot(batch, command, block, copy,
                  [&](size_t slot, const Location& location) { bind(slot, location); });
  }
  if (!signature.native) {
    for (const Binding binding : batch.bindings_of(command)) {
      const Range& array = batch.ranges[binding.range];
      if (array.nbytes) declare(array.buffer->memory, binding.writes);
    }
  }
  const Geometry geometry = Geometry::of(signature, block, slice);
  use_pipeline(Kernel::state_of(*command.pipeline));
  size_threadgroup_memory(geometry.threadgroup_bytes);
  launch(geometry);
}

void Encoder::copy(const Location& from, const Location& to, uint64_t nbytes) {
  if (blit_copy(from, to, nbytes)) return;
  declare(*from.memory, false);
  declare(*to.memory, true);
  run_builtin(context_.builtins.copy, {from.address, to.address, nbytes});
}

void Encoder::fill(const Location& to, uint64_t nbytes, uint64_t pattern, uint64_t width) {
  if (width == 1 && blit_fill(to, nbytes, static_cast<uint8_t>(pattern))) return;
  // Repeat the pattern across 8 bytes. The destination is aligned to the pattern's width, so every
  // aligned 8-byte word gets that same value.
  uint64_t word = pattern & (UINT64_MAX >> (64 - 8 * width));
  for (uint64_t bits = 8 * width; bits < 64; bits *= 2) word |= word << bits;
  declare(*to.memory, true);
  run_builtin(context_.builtins.fill, {0, to.address, nbytes, word});
}

void Encoder::run_builtin(id<MTLComputePipelineState> builtin, const BuiltinArgs& args) {
  const uint64_t threads =
      std::clamp<uint64_t>(args.nbytes / Builtins::kBytesPerThread, 1, kMaxBuiltinThreads);
  bind(kBlockSlot, constants_.push(&args, sizeof args));
  use_pipeline(builtin);
  launch({true, MTLSizeMake(threads, 1, 1), MTLSizeMake(std::min(threads, kBuiltinGroup), 1, 1)});
}

// Moves any fault and the print log into the submission's own resources, where `finish` looks.
void Encoder::collect_report() {
  declare(*own_fault_.memory, true);
  run_builtin(context_.builtins.move_fault, {fault_.address, own_fault_.address});
  if (!context_.resources.prints) return;
  // Only the GPU knows how much of the log is used, so all of it is copied.
  const Location log = fault_ + offsetof(SharedReport, prints);
  copy(log, Location::start_of(**context_.resources.prints), sizeof(PrintLog));
  barrier();
  fill(log, offsetof(PrintLog, words), 0, 1);
}

void Encoder::use_pipeline(id<MTLComputePipelineState> state) {
  if (state != bound_.pipeline) set_pipeline(state);
  bound_.pipeline = state;
}

// Also zeroes the lengths that an earlier kernel set at higher indices, which would otherwise count
// against this kernel's threadgroup memory limit.
void Encoder::size_threadgroup_memory(std::span<const Word> sizes) {
  for (size_t index = 0; index < std::max(sizes.size(), bound_.threadgroup_arrays); ++index) {
    const uint64_t nbytes = index < sizes.size() ? Geometry::threadgroup_length(sizes[index]) : 0;
    if (bound_.threadgroup_bytes[index] == nbytes) continue;
    bound_.threadgroup_bytes[index] = nbytes;
    set_threadgroup_memory(index, nbytes);
  }
  bound_.threadgroup_arrays = sizes.size();
}

API_AVAILABLE_END
}  // namespace ferrule::metal
