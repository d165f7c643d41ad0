// The CUDA backend. core/seam/backend.h has the contract of each method. Submissions go to
// Timeline, captured work to Capturer, host copies to `transfer`, and frees to DeferredFree.
//
// It uses the device's primary context, so its memory and streams work with those of PyTorch and
// CuPy.
#include "core/seam/backend.h"

#include <cstdlib>

#include "cuda/capture.h"
#include "cuda/deferred_free.h"
#include "cuda/timeline.h"
#include "cuda/transfer.h"

namespace ferrule::cuda {
namespace {

constexpr int kDLCUDA = 2;

// A GPU, with its primary context and its attributes. The context is never released, since creating
// it again is slow. The methods throw Unavailable.
struct PhysicalDevice {
  explicit PhysicalDevice(int ordinal) : driver_version(load_driver()) {
    const RelaxedCaptureScope relaxed;
    int count;
    check(cu.DeviceGetCount(&count), "counting devices", Errc::Unavailable);
    if (ordinal >= count) {
      fail(Errc::Unavailable, "there is no cuda:", ordinal, "; this process sees ", count, " GPUs");
    }
    check(cu.DeviceGet(&device, ordinal), "opening the device", Errc::Unavailable);
    check(cu.DevicePrimaryCtxRetain(&context, device), "opening the device", Errc::Unavailable);
  }

  uint32_t attribute(DeviceAttribute which) const {
    int value;
    check(cu.DeviceGetAttribute(&value, which, device), "reading its limits", Errc::Unavailable);
    return uint32_t(value);
  }

  DeviceInfo describe(int ordinal) const {
    char name[256];
    size_t memory;
    check(cu.DeviceGetName(name, sizeof name, device), "reading its name", Errc::Unavailable);
    check(cu.DeviceTotalMem(&memory, device), "reading its limits", Errc::Unavailable);
    const uint32_t capability = 10 * attribute(kMajor) + attribute(kMinor);
    if (capability < 70) {
      fail(Errc::Unavailable, name, " is sm_", capability, ", and ferrule needs sm_70 or later");
    }
    const Limits limits{.max_buffer_bytes = memory,
                        .max_group_size = {1024, 1024, 64},
                        .max_groups = {INT32_MAX, UINT16_MAX, UINT16_MAX},
                        .max_threadgroup_memory = attribute(kMaxSharedOptIn),
                        .compute_units = attribute(kMultiprocessors)};
    return {.name = name,
            .target = concat("sm_", capability, capability == 90 ? "a" : ""),
            .limits = limits,
            .dlpack_type = kDLCUDA,
            .ordinal = ordinal,
            .driver_version = driver_version};
  }

  // Whether cuStreamWriteValue64 can be used.
  bool can_write_values() const {
    const char* const allowed = std::getenv("FERRULE_CUDA_MEMOPS");
    return attribute(kCanWriteValue64) && !(allowed && std::string_view(allowed) == "0");
  }

  const int driver_version;
  int device;
  Context context;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(const PhysicalDevice& gpu, int ordinal)
      : context_(gpu.context), info_(gpu.describe(ordinal)) {
    timeline_.emplace(context_, gpu.attribute(kMajor) >= 9, info_.limits.compute_units,
                      gpu.can_write_values());
    capturer_.emplace(timeline_->target(), transfers_.get());
    info_.stream = reinterpret_cast<uintptr_t>(imports_.get());
  }

  ~CudaBackend() override {
    const ContextScope scope(context_);
    deferred_free_.reset();
    capturer_.reset();
    timeline_.reset();
    event_.reset();
    imports_.reset();
    transfers_.reset();
  }

  const DeviceInfo& info() const override { return info_; }

  Memory allocate(size_t nbytes, Placement placement) override {
    const ContextScope scope(context_);
    // A non-null `handle` marks memory that this backend allocated, and so must free.
    Memory memory{.size = nbytes, .handle = this};
    void* host = nullptr;
    const auto attempt = [&] {
      return placement == Placement::Device ? cu.MemAlloc(&memory.address, nbytes)
                                            : cu.MemHostAlloc(&host, nbytes, kPortableAndMapped);
    };
    Status status = attempt();
    if (status == Status::OutOfMemory) {
      deferred_free_->drain();
      status = attempt();
    }
    if (status == Status::OutOfMemory) {
      fail(Errc::OutOfMemory, info_.name, " has no room for ", nbytes, " more bytes, of its ",
           info_.limits.max_buffer_bytes, "; free other tensors");
    }
    check(status, "allocating memory");
    if (host) {
      memory.host = static_cast<std::byte*>(host);
      memory.address = reinterpret_cast<uintptr_t>(host);
    }
    return memory;
  }

  Memory import(std::byte*, size_t, bool) override {
    fail(Errc::Unavailable, "a CUDA device cannot share the host's memory");
  }

  Memory adopt(Shared shared, size_t nbytes) override {
    return {.address = reinterpret_cast<uintptr_t>(shared.data) + shared.offset, .size = nbytes};
  }

  Shared share(const Memory& memory) const override {
    if (memory.handle) deferred_free_->note_export(memory);
    return Backend::share(memory);
  }

  void release(const Memory& memory) noexcept override {
    if (memory.handle) deferred_free_->free(memory);
  }

  void await_releases() noexcept override { deferred_free_->drain(); }

  void transfer(const Memory& memory, size_t offset, std::byte* host, size_t nbytes, bool to_device,
                size_t rows, size_t pitch) override {
    const ContextScope scope(context_);
    cuda::transfer({memory.address + offset, nbytes, rows, pitch}, host, to_device,
                   transfers_.get());
  }

  std::unique_ptr<Executable> load(std::string_view image, const std::string& entry,
                                   const Signature& signature, bool) override {
    const ContextScope scope(context_);
    auto kernel = std::make_unique<Kernel>(context_, std::string(image), entry);
    if (signature.native) kernel->check_parameters(entry, signature);
    kernel->plan_shared_memory(signature, info_.limits.max_threadgroup_memory);
    return kernel;
  }

  std::shared_ptr<Prepared> prepare(const Batch& batch, Reuse) override {
    return prepare_graph(context_, batch);
  }

  void submit(const Submission& submission, uint64_t serial) override {
    timeline_->submit(submission, serial);
  }

  uint64_t wait(uint64_t serial, std::chrono::nanoseconds timeout) override {
    return timeline_->wait(serial, timeout);
  }

  Report finish(uint64_t serial) override { return timeline_->finish(serial); }

  void follow(uintptr_t stream) override {
    const ContextScope scope(context_);
    const Stream foreign = reinterpret_cast<Stream>(stream);
    // Waiting for a capturing stream would pull our streams into its capture, where their work
    // would be recorded instead of run.
    if (cuda::is_capturing(foreign)) {
      fail(Errc::State,
           "the other library's stream is capturing a CUDA graph, which ferrule's work "
           "cannot be part of; call from_dlpack and ordered_with outside the capture");
    }
    order_streams(foreign, {timeline_->rejoined_stream(), transfers_.get()});
  }

  bool lead(uintptr_t stream, std::chrono::nanoseconds timeout) override {
    if (!timeline_->flush(timeout)) return false;
    const ContextScope scope(context_);
    const Stream foreign = reinterpret_cast<Stream>(stream);
    // A capturing stream may not wait for work outside its graph, so the host waits instead.
    if (cuda::is_capturing(foreign)) return timeline_->drain(timeout);
    order_streams(timeline_->rejoined_stream(), {foreign});
    return true;
  }

  bool flush(std::chrono::nanoseconds timeout) override { return timeline_->flush(timeout); }

  bool is_capturing(uintptr_t stream) override {
    const Stream foreign = reinterpret_cast<Stream>(stream);
    if (foreign == kLegacyStream) return false;  // it cannot be captured
    const ContextScope scope(context_);
    return cuda::is_capturing(foreign);
  }

  void capture(const Submission& submission, std::shared_ptr<const void> owner) override {
    const ContextScope scope(context_);
    capturer_->capture(submission, std::move(owner));
  }

  std::optional<Fault> take_captured_fault() override { return capturer_->take_fault(); }

 private:
  // Makes each of the `later` streams wait for the work that `first` holds now.
  void order_streams(Stream first, std::initializer_list<Stream> later) {
    std::lock_guard lock(event_mutex_);
    check(cu.EventRecord(event_.get(), first), "ordering with another stream", Errc::Bind);
    for (Stream stream : later) {
      check(cu.StreamWaitEvent(stream, event_.get(), 0), "ordering with another stream",
            Errc::Bind);
    }
  }

  const Context context_;
  DeviceInfo info_;
  OwnedStream transfers_ = make_stream();
  // The stream that we name to DLPack producers, which make it wait for their work. It runs none of
  // our work, since a capturing producer would pull it into the capture.
  OwnedStream imports_ = make_stream();
  std::mutex event_mutex_;
  OwnedEvent event_ = make_event(kNoTiming);
  std::optional<Timeline> timeline_;
  std::optional<Capturer> capturer_;
  mutable std::optional<DeferredFree> deferred_free_{std::in_place, context_};
};

}  // namespace
}  // namespace ferrule::cuda

std::shared_ptr<ferrule::Backend> ferrule::open_cuda(int ordinal) {
  const cuda::PhysicalDevice gpu(ordinal);
  const cuda::ContextScope scope(gpu.context);
  return std::make_shared<cuda::CudaBackend>(gpu, ordinal);
}
