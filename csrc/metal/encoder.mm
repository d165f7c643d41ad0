#include "metal/encoder.h"

#include <algorithm>
#include <utility>

#include "metal/kernel.h"
#include "metal/shared_report.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

// Metal 3 requires a blit's offsets and size to be multiples of 4 bytes. Metal 4's headers do not
// say, so anything unaligned goes to a builtin kernel.
constexpr uint64_t kBlitAlignment = 4;
// A blit of 4 GiB is reported to do nothing, so long blits are split.
constexpr uint64_t kMaxBlitBytes = uint64_t{1} << 31;

constexpr uint64_t kBuiltinGroup = 256;
constexpr uint64_t kMaxBuiltinThreads = 1 << 20;

// An upper bound on the constants that encoding writes. A Replay holds its own argument blocks.
size_t argument_bytes(const Submission& submission) {
  const Replay* replay = Replay::of(submission);
  if (replay && !replay->icbs().empty()) return 0;
  const std::vector<Command>& commands = submission.batch->commands;
  size_t nbytes = 0;
  for (size_t index = 0; index < commands.size(); ++index) {
    const Command& command = commands[index];
    if (command.kind == Command::Kind::Indirect) {
      nbytes += argument_bytes(submission.batch->indirect[command.first_word]);
    } else if (!command.pipeline) {
      nbytes += ConstantWriter::footprint(sizeof(ByteRange));
    } else if (!replay || !replay->table(index)) {
      nbytes += ConstantWriter::footprint(command.pipeline->signature);
    }
  }
  return nbytes;
}

// Whether the submission runs a Replay whose kernels have checks, and so may write the device's
// shared fault record.
bool replay_may_fault(const Submission& submission) {
  const Replay* replay = Replay::of(submission);
  return replay ? replay->may_fault()
                : std::ranges::any_of(submission.batch->indirect, replay_may_fault);
}

}  // namespace

size_t Encoder::constant_bytes(const Submission& submission) {
  static_assert(ConstantWriter::footprint(sizeof(Fault)) == SubmissionResources::kTimestampsOffset);
  const size_t timestamp_bytes = submission.timings ? GpuTimer::bytes_for(*submission.batch) : 0;
  return SubmissionResources::kTimestampsOffset + ConstantWriter::footprint(timestamp_bytes) +
         argument_bytes(submission);
}

Encoder::Encoder(const Context& context, const SubmissionResources& resources)
    : context_(context),
      visibility_(context.may_alias ? MTL4VisibilityOptionDevice | MTL4VisibilityOptionResourceAlias
                                    : MTL4VisibilityOptionDevice),
      resources_(resources),
      constants_(*resources.constants) {
  const Fault none{};
  submission_fault_ = constants_.push(&none, sizeof none);
  fault_ = resources.prints ? context.shared_report.address : submission_fault_;
  [context_.command_buffer beginCommandBufferWithAllocator:resources.allocator];
}

Encoder::~Encoder() {
  end_encoder();
  [context_.command_buffer endCommandBuffer];
}

void Encoder::encode(const Submission& submission) {
  // If a Replay's kernels write the shared fault record, all other kernels must write it too, so
  // that the earliest fault is the one kept.
  if (replay_may_fault(submission)) fault_ = context_.shared_report.address;
  begin_encoder();
  run_levels(submission);
  if (fault_ == submission_fault_) return;
  barrier();
  collect_report();
}

// Moves any fault and the print log into the submission's own resources, where `finish` looks.
void Encoder::collect_report() {
  context_.table.bind(0, fault_);
  context_.table.bind(1, submission_fault_);
  run_builtin(context_.builtins.move_fault, 1);
  if (!resources_.prints) return;
  // Only the GPU knows how much of the log is used, so all of it is copied.
  id<MTLBuffer> shared = MemoryManager::buffer_of(context_.shared_report);
  [encoder_ copyFromBuffer:shared
              sourceOffset:offsetof(SharedReport, prints)
                  toBuffer:MemoryManager::buffer_of(**resources_.prints)
         destinationOffset:0
                      size:sizeof(PrintLog)];
  barrier();
  [encoder_ fillBuffer:shared
                 range:NSMakeRange(offsetof(SharedReport, prints), offsetof(PrintLog, words))
                 value:0];
}

// Runs one command at a time, so that each interval between timestamps belongs to one command.
void Encoder::encode_timed(const Submission& submission, const GpuTimer& timer) {
  uint64_t destination = constants_.skip(GpuTimer::bytes_for(*submission.batch));
  for (std::span<const uint32_t> left = submission.batch->order; !left.empty();) {
    const size_t count = std::min(left.size(), GpuTimer::kRoundCommands);
    begin_encoder();
    run_builtin(context_.builtins.idle, 1);  // a timestamp with no work before it reads 0
    timer.write_timestamp(encoder_, 0);
    for (size_t n = 0; n < count; ++n) {
      barrier();
      run(submission, left[n]);
      timer.write_timestamp(encoder_, n + 1);
    }
    timer.update_fence(encoder_);
    end_encoder();
    timer.resolve(context_.command_buffer, count + 1, destination);
    destination += (count + 1) * sizeof(uint64_t);
    left = left.subspan(count);
  }
  if (fault_ == submission_fault_) return;
  begin_encoder();
  collect_report();
}

void Encoder::begin_encoder() {
  end_encoder();
  encoder_ =
      require([context_.command_buffer computeCommandEncoder], Errc::OutOfMemory, "an encoder");
  bound_ = {};
  // Wait for all earlier encoders on the queue. Metal 4 orders nothing by itself, not even one
  // commit after another.
  [encoder_ barrierAfterQueueStages:kStages beforeStages:kStages visibilityOptions:visibility_];
}

void Encoder::end_encoder() {
  [encoder_ endEncoding];
  encoder_ = nil;
}

void Encoder::barrier() {
  [encoder_ barrierAfterEncoderStages:kStages
                  beforeEncoderStages:kStages
                    visibilityOptions:visibility_];
}

void Encoder::run_levels(const Submission& submission) {
  const Batch& batch = *submission.batch;
  const Command* previous = nullptr;
  for (const uint32_t index : batch.order) {
    if (previous && previous->level != batch.commands[index].level) barrier();
    previous = &batch.commands[index];
    run(submission, index);
  }
}

void Encoder::run(const Submission& submission, uint32_t index) {
  const Batch& batch = *submission.batch;
  const Command& command = batch.commands[index];
  const auto range = [&](size_t n) -> const Span& {
    return batch.ranges[batch.bindings_of(command)[n].range];
  };
  switch (command.kind) {
    case Command::Kind::Dispatch: return dispatch(submission, index);
    case Command::Kind::Copy: return copy(submission.args<CopyArgs>(command), range(0), range(1));
    case Command::Kind::Fill: return fill(submission.args<FillArgs>(command), range(0));
    case Command::Kind::Indirect: return execute_indirect(batch.indirect[command.first_word]);
  }
}

void Encoder::dispatch(const Submission& submission, uint32_t index) {
  const Command& command = submission.batch->commands[index];
  if (submission.args<Launch>(command).empty()) return;

  const Signature& signature = command.pipeline->signature;
  const Word* block = submission.block(command);
  const Replay* replay = Replay::of(submission);
  id<MTL4ArgumentTable> table = replay ? replay->table(index) : nil;
  if (!table) {
    const uint64_t block_address = constants_.push_block(signature, block, fault_);
    context_.table.bind(*submission.batch, command, block, block_address);
    table = context_.table.native();
  }
  set_state(Kernel::of(*command.pipeline).state(), table);

  const Geometry shape(signature, block);
  size_threadgroup_memory(shape.threadgroup_bytes);
  if (shape.counts_threads) {
    [encoder_ dispatchThreads:shape.grid threadsPerThreadgroup:shape.group];
  } else {
    [encoder_ dispatchThreadgroups:shape.grid threadsPerThreadgroup:shape.group];
  }
}

// Runs one range of an ICB: as MTLIndirectCommandBuffers if its Replay has them, and otherwise as
// direct dispatches.
void Encoder::execute_indirect(const Submission& range) {
  Replay* replay = Replay::of(range);
  if (!replay || replay->icbs().empty()) return run_levels(range);

  // Two precautions, from another project's notes on hardware. An argument table, once set on an
  // encoder, overrides the ICB's own buffers, so start a new encoder. And an encoder with no
  // pipeline state runs nothing, though the ICB's commands name theirs, so set a placeholder.
  if (bound_.table) begin_encoder();
  set_state(context_.builtins.idle, nil);

  const bool optimizes = std::exchange(replay->wants_optimizing, false);
  for (const Replay::Icb& icb : replay->icbs()) {
    const NSRange whole = NSMakeRange(0, icb.get().size);
    if (optimizes) [encoder_ optimizeIndirectCommandBuffer:icb.get() withRange:whole];
    if (optimizes || &icb != &replay->icbs().front()) barrier();
    [encoder_ executeCommandsInBuffer:icb.get() withRange:whole];
  }
  bound_.state = nil;  // the pipeline state after an ICB is undocumented, so set it again
}

void Encoder::copy(const CopyArgs& args, const Span& source, const Span& destination) {
  const bool aligned = (args.source | args.destination) % kBlitAlignment == 0;
  const uint64_t blitted = aligned ? args.nbytes - args.nbytes % kBlitAlignment : 0;
  for (uint64_t done = 0; done < blitted; done += kMaxBlitBytes) {
    const Memory &from = source.buffer->memory, &to = destination.buffer->memory;
    [encoder_ copyFromBuffer:MemoryManager::buffer_of(from)
                sourceOffset:MemoryManager::offset_of(from, args.source + done)
                    toBuffer:MemoryManager::buffer_of(to)
           destinationOffset:MemoryManager::offset_of(to, args.destination + done)
                        size:std::min(blitted - done, kMaxBlitBytes)];
  }
  if (blitted < args.nbytes) {
    context_.table.bind(0, args.source);
    context_.table.bind(1, args.destination);
    run_grid_stride(context_.builtins.copy, {blitted, args.nbytes, 0}, args.nbytes - blitted);
  }
}

void Encoder::fill(const FillArgs& args, const Span& destination) {
  if (args.width == 1 && (args.destination | args.nbytes) % kBlitAlignment == 0) {
    id<MTLBuffer> buffer = MemoryManager::buffer_of(destination.buffer->memory);
    const uint64_t offset = args.destination - buffer.gpuAddress;
    for (uint64_t done = 0; done < args.nbytes; done += kMaxBlitBytes) {
      [encoder_ fillBuffer:buffer
                     range:NSMakeRange(offset + done, std::min(args.nbytes - done, kMaxBlitBytes))
                     value:static_cast<uint8_t>(args.pattern)];
    }
    return;
  }
  // Repeat the pattern across 8 bytes. The destination is aligned to the pattern's width, so every
  // aligned 8-byte word gets that same value.
  uint64_t word = args.pattern & (UINT64_MAX >> (64 - 8 * args.width));
  for (uint64_t bits = 8 * args.width; bits < 64; bits *= 2) word |= word << bits;
  const uint64_t begin = args.destination % 8, end = begin + args.nbytes;
  context_.table.bind(0, args.destination - begin);
  run_grid_stride(context_.builtins.fill, {begin, end, word}, round_up(end, 8) / 8);
}

void Encoder::run_grid_stride(id<MTLComputePipelineState> builtin, const ByteRange& range,
                              uint64_t items) {
  context_.table.bind(kBlockSlot, constants_.push(&range, sizeof range));
  run_builtin(builtin, std::min(items, kMaxBuiltinThreads));
}

void Encoder::run_builtin(id<MTLComputePipelineState> builtin, uint64_t threads) {
  set_state(builtin, context_.table.native());
  [encoder_ dispatchThreads:MTLSizeMake(threads, 1, 1)
      threadsPerThreadgroup:MTLSizeMake(std::min(threads, kBuiltinGroup), 1, 1)];
}

void Encoder::set_state(id<MTLComputePipelineState> state, id<MTL4ArgumentTable> table) {
  if (state != bound_.state) [encoder_ setComputePipelineState:state];
  if (table != bound_.table) [encoder_ setArgumentTable:table];
  bound_.state = state;
  bound_.table = table;
}

// Also zeroes the lengths that an earlier kernel set at higher indices, which would otherwise count
// against this kernel's threadgroup memory limit.
void Encoder::size_threadgroup_memory(std::span<const Word> sizes) {
  for (size_t index = 0; index < std::max(sizes.size(), bound_.threadgroup_arrays); ++index) {
    const uint64_t nbytes = index < sizes.size() ? Geometry::threadgroup_length(sizes[index]) : 0;
    if (bound_.threadgroup_bytes[index] == nbytes) continue;
    bound_.threadgroup_bytes[index] = nbytes;
    [encoder_ setThreadgroupMemoryLength:nbytes atIndex:index];
  }
  bound_.threadgroup_arrays = sizes.size();
}

API_AVAILABLE_END
}  // namespace ferrule::metal
