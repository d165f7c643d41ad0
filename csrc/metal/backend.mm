// The Metal 4 backend. core/seam/backend.h has the contract of each method.
//
// A submission is one commit of one MTL4CommandBuffer:
//   submit  takes SubmissionResources from the pool, encodes (encoder.h), commits the residency
//           set (memory_manager.h), and commits to the queue (timeline.h).
//   wait    waits for both the queue's event and the commit's feedback.
//   finish  reads the fault record, the print log and the timestamps, and recycles the resources.
//
// A Metal 4 command buffer retains nothing. So, until `finish`, the core keeps a submission's
// buffers and pipelines alive, and this file keeps its SubmissionResources alive.
//
// Calls to `submit` never overlap, so the command buffer and the argument table need no lock. Any
// thread may call in, so each method that calls Metal opens an autorelease pool.
#include "core/seam/backend.h"

#include <deque>
#include <mutex>

#include "metal/device.h"
#include "metal/encoder.h"
#include "metal/kernel.h"
#include "metal/shared_report.h"
#include "metal/submission_resources.h"
#include "metal/tensor.h"
#include "metal/timeline.h"
#include "metal/trial.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(26.0))

namespace {

DeviceInfo describe_device(id<MTLDevice> device) {
  const MTLSize group = device.maxThreadsPerThreadgroup;
  DeviceInfo info{.name = device.name.UTF8String, .target = "metal4.0", .limits = {}};
  info.dlpack_type = 8;  // kDLMetal
  info.uses_host_memory = true;
  info.limits.max_buffer_bytes = device.maxBufferLength;
  info.limits.max_threads_per_group = static_cast<uint32_t>(group.width);
  info.limits.max_group_size = {group.width, group.height, group.depth};
  info.limits.max_threadgroup_memory = static_cast<uint32_t>(device.maxThreadgroupMemoryLength);
  info.limits.compute_units = 7;  // Metal reports no core count; M-series GPUs have 7 or more
  return info;
}

class MetalBackend final : public Backend {
 public:
  // If `icbs_work` is not given, the first indirect command buffer (ICB) runs the trial of trial.h.
  MetalBackend(id<MTLDevice> device, std::optional<bool> icbs_work)
      : device_(device),
        info_(describe_device(device)),
        queue_(require([device newMTL4CommandQueue], Errc::Unavailable, "a command queue")),
        command_buffer_(require([device newCommandBuffer], Errc::Unavailable, "a command buffer")),
        compiler_(Compiler::shared(device)),
        builtins_(*compiler_),
        table_(device),
        manager_(device, queue_),
        shared_report_(manager_, sizeof(SharedReport)),
        resource_pool_(device, manager_),
        timeline_(device, queue_),
        icbs_work_(icbs_work) {
    std::memset(shared_report_->host, 0, offsetof(SharedReport, prints.words));
  }

  const DeviceInfo& info() const override { return info_; }

  // The CPU and the GPU share all memory, so placement makes no difference.
  Memory allocate(size_t nbytes, Placement) override {
    return with_autorelease_pool([&] { return manager_.allocate(nbytes); });
  }

  Memory import(std::byte* host, size_t nbytes, bool /*read_only*/) override {
    return with_autorelease_pool([&] { return manager_.import(host, nbytes); });
  }

  // DLPack names Metal memory by the buffer object, never by a pointer.
  Memory adopt(Shared shared, size_t nbytes) override {
    return with_autorelease_pool([&] {
      return manager_.import((__bridge id<MTLBuffer>)shared.data, shared.offset, nbytes);
    });
  }

  Shared share(const Memory& memory) const override {
    return with_autorelease_pool(
        [&] { return Shared{memory.handle, MemoryManager::offset_of(memory, memory.address)}; });
  }

  void release(const Memory& memory) noexcept override { manager_.release(memory); }

  // The residency set retains a released buffer until the set's next commit, so commit it.
  void trim() noexcept override {
    @autoreleasepool {
      resource_pool_.clear();
      manager_.commit();
    }
  }

  TensorSupport tensor_support(const TensorLayout& layout) override {
    return with_autorelease_pool([&] { return support_for(device_, layout); });
  }

  std::unique_ptr<NativeTensor> make_tensor(const Memory& memory, size_t offset,
                                            const TensorLayout& layout) override {
    return with_autorelease_pool(
        [&] { return std::make_unique<Tensor>(manager_, new_tensor(memory, offset, layout)); });
  }

  std::unique_ptr<Executable> load(std::string_view image, const std::string& entry,
                                   const Signature& signature, bool fast_math) override {
    return with_autorelease_pool([&] {
      id<MTLLibrary> library = compiler_->library(std::string(image), fast_math);
      return std::make_unique<Kernel>(*compiler_, library, entry, signature);
    });
  }

  std::shared_ptr<Prepared> prepare(const Batch& batch, Reuse reuse) override {
    return with_autorelease_pool([&] {
      auto replay = std::make_shared<Replay>(manager_, batch, shared_report_->address);
      if (reuse != Reuse::Tape && icbs_work() && replay->build_icbs(device_, manager_, batch)) {
        replay->wants_optimizing = reuse == Reuse::OptimizedIndirect;
      } else {
        replay->build_tables(device_, batch);
      }
      return replay;
    });
  }

  void submit(const Submission& submission, uint64_t serial) override {
    with_autorelease_pool([&] {
      std::unique_ptr<SubmissionResources> resources =
          resource_pool_.take(Encoder::constant_bytes(submission));
      if (submission.batch->prints) resources->prints.emplace(manager_, sizeof(PrintLog));
      encode(submission, *resources);
      manager_.commit();
      // Lock before the commit: another thread may call `finish` for this serial as soon as the GPU
      // is done, and must find the resources in `in_flight_`.
      const std::lock_guard lock(mutex_);
      timeline_.commit(command_buffer_, serial);
      in_flight_.push_back(std::move(resources));
    });
  }

  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout) override {
    return with_autorelease_pool([&] { return timeline_.wait(serial, timeout); });
  }

  Report finish(uint64_t /*serial*/) override {
    return with_autorelease_pool([&] {
      std::unique_lock lock(mutex_);
      std::unique_ptr<SubmissionResources> resources = std::move(in_flight_.front());
      in_flight_.pop_front();
      lock.unlock();
      Report report;
      if (resources->fault().site) report.fault = resources->fault();
      if (const auto& log = resources->prints) {
        report.prints = Report::Prints(*reinterpret_cast<const PrintLog*>((*log)->host));
      }
      if (resources->timed) timer_->read(resources->timestamps(), *resources->timed);
      resource_pool_.recycle(std::move(resources));
      return report;
    });
  }

 private:
  void encode(const Submission& submission, SubmissionResources& resources) {
    resources.timed = submission.timings ? &submission : nullptr;
    if (resources.timed && !timer_) timer_.emplace(device_);
    Encoder encoder({command_buffer_, builtins_, table_, *shared_report_, manager_.may_alias()},
                    resources);
    if (resources.timed) {
      encoder.encode_timed(submission, *timer_);
    } else {
      encoder.encode(submission);
    }
  }

  bool icbs_work() {
    const std::lock_guard lock(trial_mutex_);
    if (!icbs_work_) icbs_work_ = icb_trial_failure(device_).empty();
    return *icbs_work_;
  }

  id<MTLDevice> device_;
  const DeviceInfo info_;
  id<MTL4CommandQueue> queue_;
  // Reused by every submission, whose encoded commands live in its own command allocator.
  id<MTL4CommandBuffer> command_buffer_;
  const std::shared_ptr<const Compiler> compiler_;
  const Builtins builtins_;
  ArgumentTable table_;
  MemoryManager manager_;
  const InternalBuffer shared_report_;  // holds a SharedReport
  SubmissionResourcePool resource_pool_;
  Timeline timeline_;
  // Created by the first profiled submission.
  std::optional<GpuTimer> timer_;

  std::mutex trial_mutex_;  // guards `icbs_work_`
  std::optional<bool> icbs_work_;

  std::mutex mutex_;                                            // guards `in_flight_`
  std::deque<std::unique_ptr<SubmissionResources>> in_flight_;  // oldest serial first
};

void destroy(MetalBackend* backend) {
  @autoreleasepool {
    delete backend;
  }
}

}  // namespace

std::string icb_trial_failure(id<MTLDevice> device) {
  // A second backend, with its own queue, so that a GPU fault in the trial does not lose the user's
  // device. It is told that ICBs work, so it uses them and starts no trial of its own.
  MetalBackend trial_backend(device, true);
  return compare_indirect_with_direct(trial_backend);
}

API_AVAILABLE_END
}  // namespace ferrule::metal

namespace ferrule {

std::shared_ptr<Backend> open_metal(int ordinal) {
  if (ordinal != 0) {
    fail(Errc::Unavailable, "there is no metal:", ordinal, ", since a Mac has one GPU; use metal");
  }
  return metal::with_autorelease_pool([]() -> std::shared_ptr<Backend> {
    if (__builtin_available(macOS 26.0, *)) {
      return {new metal::MetalBackend(metal::system_device(), std::nullopt), metal::destroy};
    }
    metal::refuse_old_macos();
  });
}

}  // namespace ferrule
