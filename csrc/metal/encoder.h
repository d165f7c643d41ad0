// Translates one submission into Metal's command buffers. Each path supplies the calls.
#pragma once

#include <array>

#include "metal/arguments.h"
#include "metal/builtins.h"
#include "metal/submission_resources.h"
#include "metal/timeline.h"
#include "metal/work.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

// The base of whatever a path prepares for a batch.
struct Replay : Prepared {
  static Replay* of(const Submission& submission) {
    return static_cast<Replay*>(submission.prepared.get());
  }

  // The GPU holds the batch's commands, in indirect command buffers (ICBs). The other members are
  // set only then.
  bool is_indirect = false;
  bool may_fault = false;  // some kernel has a check, and so may write the SharedReport
  double work = 0;
};

// Lives for one submission, on the submitting thread.
//
// A submission is one command buffer with a barrier between levels, unless its work is above the
// limit of work.h. It is then cut between levels, or within a level that is itself too long, or
// even within a command. A profiled submission has a command buffer for each command, whose times
// Metal reports. Each command buffer is committed as soon as it is full.
class Encoder {
 public:
  // What a submission needs, which must be known before any of it is encoded.
  struct Needs {
    static Needs of(const Submission& submission, const WorkLimit& limit);

    size_t constant_bytes = 0;  // an upper bound
    double work = 0;
    bool shares_fault = false;  // its kernels report to the device's SharedReport
  };

  struct Context {
    const Builtins& builtins;
    const WorkLimit& limit;
    Timeline& timeline;
    const Memory& shared_report;  // holds the device's SharedReport
    const SubmissionResources& resources;
    Needs needs;
    uint64_t serial;
  };

  // Encodes and commits the submission. Call it once. If it throws OutOfMemory, nothing was
  // committed. It also throws DeviceLost.
  void encode(const Submission& submission);

 protected:
  explicit Encoder(const Context& context);
  // A subclass's destructor must end any encoder that is still open, and commit nothing.
  ~Encoder() = default;

  // Opens a command buffer whose work follows all that was committed before. Throws OutOfMemory.
  virtual void begin() = 0;
  virtual void commit(Timeline::Receipt receipt) = 0;
  virtual void barrier() = 0;

  virtual void set_pipeline(id<MTLComputePipelineState> state) = 0;
  virtual void set_threadgroup_memory(size_t index, uint64_t nbytes) = 0;
  virtual void bind(size_t slot, const Location& location) = 0;
  // Says that kernels of this command buffer will reach `memory` through an address, not a slot.
  virtual void declare(const Memory& /*memory*/, bool /*written*/) {}
  virtual void launch(const Geometry& geometry) = 0;

  // A path may have shortcuts. Each returns false, and encodes nothing, if it does not apply.
  virtual bool bind_prepared(const Replay&, uint32_t /*command*/) { return false; }
  virtual bool blit_copy(const Location& /*from*/, const Location& /*to*/, uint64_t /*nbytes*/) {
    return false;
  }
  virtual bool blit_fill(const Location& /*to*/, uint64_t /*nbytes*/, uint8_t /*value*/) {
    return false;
  }
  // Only for a path whose Replays can be indirect.
  virtual void execute(Replay& /*indirect*/) {}

  // Calls `set_pipeline` if need be.
  void use_pipeline(id<MTLComputePipelineState> state);

  const Context context_;
  // The state last set on the open encoder, so that redundant calls are skipped. The pointer is
  // only compared, so it need not retain.
  struct BoundState {
    __unsafe_unretained id<MTLComputePipelineState> pipeline = nil;
    std::array<uint64_t, kMaxSlots> threadgroup_bytes{};
    size_t threadgroup_arrays = 0;
  } bound_;

 private:
  void open();
  void cut();
  // Cuts if `work` does not fit in the open command buffer, and returns whether it did.
  bool make_room(double work);
  void spend(double work);

  void run_levels(const Submission& submission);
  void run_timed(const Submission& submission);
  void run(const Submission& submission, uint32_t index);
  void run_indirect(const Submission& range);
  void dispatch(const Submission& submission, uint32_t index, const Slice& slice);
  void copy(const Location& from, const Location& to, uint64_t nbytes);
  void fill(const Location& to, uint64_t nbytes, uint64_t pattern, uint64_t width);
  void run_builtin(id<MTLComputePipelineState> builtin, const BuiltinArgs& args);
  void collect_report();
  void size_threadgroup_memory(std::span<const Word> sizes);

  ConstantWriter constants_;
  const Location own_fault_;  // the submission's fault record
  const Location fault_;      // the record that kernels write: `own_fault_`, or the SharedReport's
  const bool is_long_;        // otherwise no work needs counting
  double spent_ = 0;          // in the open command buffer
  Interval* timing_ = nullptr;
  bool has_committed_ = false;
};

API_AVAILABLE_END
}  // namespace ferrule::metal
