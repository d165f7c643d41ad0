#include "metal/backend.h"

#include "metal/cores.h"
#include "metal/shared_report.h"

namespace ferrule::metal {
API_AVAILABLE_BEGIN(macos(14.0))

namespace {

DeviceInfo describe_device(id<MTLDevice> device, const char* path, const char* target) {
  const MTLSize group = device.maxThreadsPerThreadgroup;
  DeviceInfo info{
      .name = concat(device.name.UTF8String, ", ", path), .target = target, .limits = {}};
  info.dlpack_type = 8;  // kDLMetal
  info.uses_host_memory = true;
  info.limits.max_buffer_bytes = device.maxBufferLength;
  info.limits.max_threads_per_group = static_cast<uint32_t>(group.width);
  info.limits.max_group_size = {group.width, group.height, group.depth};
  info.limits.max_threadgroup_memory = static_cast<uint32_t>(device.maxThreadgroupMemoryLength);
  info.limits.compute_units = gpu_cores();
  return info;
}

}  // namespace

MetalBackend::MetalBackend(id<MTLDevice> device, const char* path, const char* target,
                           std::shared_ptr<const Compiler> compiler,
                           std::unique_ptr<Residency> residency)
    : device_(device),
      info_(describe_device(device, path, target)),
      limit_(info_.limits.compute_units),
      compiler_(std::move(compiler)),
      builtins_(*compiler_),
      manager_(device, std::move(residency)),
      shared_report_(manager_, sizeof(SharedReport)),
      resource_pool_(manager_) {}

// The CPU and the GPU share all memory, so placement makes no difference.
Memory MetalBackend::allocate(size_t nbytes, Placement) {
  return with_autorelease_pool([&] { return manager_.allocate(nbytes); });
}

Memory MetalBackend::import(std::byte* host, size_t nbytes, bool /*read_only*/) {
  return with_autorelease_pool([&] { return manager_.import(host, nbytes); });
}

// DLPack names Metal memory by the buffer object, never by a pointer.
Memory MetalBackend::adopt(Shared shared, size_t nbytes) {
  return with_autorelease_pool(
      [&] { return manager_.import((__bridge id<MTLBuffer>)shared.data, shared.offset, nbytes); });
}

Shared MetalBackend::share(const Memory& memory) const {
  return with_autorelease_pool(
      [&] { return Shared{memory.handle, Location::start_of(memory).offset()}; });
}

void MetalBackend::trim() noexcept {
  @autoreleasepool {
    resource_pool_.clear();
    manager_.residency().commit();
  }
}

void MetalBackend::submit(const Submission& submission, uint64_t serial) {
  with_autorelease_pool([&] {
    const Encoder::Needs needs = Encoder::Needs::of(submission, limit_);
    std::unique_ptr<SubmissionResources> resources = resource_pool_.take(needs.constant_bytes);
    if (submission.batch->prints) resources->prints.emplace(manager_, sizeof(PrintLog));
    const Encoder::Context context{builtins_,  limit_, timeline_, *shared_report_,
                                   *resources, needs,  serial};
    // Another thread may call `finish` for this serial as soon as the GPU is done, and must find
    // the resources there.
    std::unique_lock lock(mutex_);
    in_flight_.push_back(std::move(resources));
    lock.unlock();
    try {
      encode(submission, context);
    } catch (...) {
      lock.lock();
      in_flight_.pop_back();
      throw;
    }
  });
}

uint64_t MetalBackend::wait(uint64_t serial, std::chrono::nanoseconds timeout) {
  return timeline_.wait(serial, timeout);
}

Report MetalBackend::finish(uint64_t /*serial*/) {
  std::unique_lock lock(mutex_);
  std::unique_ptr<SubmissionResources> resources = std::move(in_flight_.front());
  in_flight_.pop_front();
  lock.unlock();
  Report report;
  if (resources->fault().site) report.fault = resources->fault();
  if (const auto& log = resources->prints) {
    report.prints = Report::Prints(*reinterpret_cast<const PrintLog*>((*log)->host));
  }
  resource_pool_.recycle(std::move(resources));
  return report;
}

API_AVAILABLE_END
}  // namespace ferrule::metal
