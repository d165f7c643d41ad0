#include "core/api/device.h"

#include <pthread.h>

#include "core/api/transfer.h"
#include "core/base/cgroup.h"

namespace ferrule {
namespace {

struct Registry {
  Registry() {
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
  }

  std::mutex mutex;
  std::vector<std::weak_ptr<Device>> devices;
  std::atomic<uint64_t> last_device = 0, last_event = 0, last_tensor = 0;
};

// Never destroyed: our threads may outlive the program's statics.
Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

thread_local std::map<uint64_t, uintptr_t> foreign_streams;  // by device

DeviceInfo within_container(DeviceInfo info) {
  if (!info.uses_host_memory) return info;
  info.limits.max_buffer_bytes =
      std::min(info.limits.max_buffer_bytes, Cgroups::own().memory_limit());
  return info;
}

}  // namespace

Device::Device(std::shared_ptr<Backend> backend, uint64_t id, DeviceOptions options)
    : backend_(std::move(backend)),
      info_(within_container(backend_->info())),
      barriers_(options.barriers),
      workspace_{.device = id,
                 .limits = info().limits,
                 .pool = std::make_shared<Pool>(backend_, id, info().limits.max_buffer_bytes,
                                                sweep_timer_),
                 .recordings = std::make_shared<RecordingPool>(sweep_timer_),
                 .shuffle_seed = options.shuffle_seed},
      queue_(std::make_shared<Queue>(backend_, sweep_timer_)) {}

std::shared_ptr<Device> Device::open(std::shared_ptr<Backend> backend, DeviceOptions options) {
  Registry& known = registry();
  auto device = owned_by_this_process(new Device(std::move(backend), ++known.last_device, options));
  const auto sweep = [backend = device->backend_, pool = device->workspace_.pool,
                      recordings = device->workspace_.recordings](bool idle) {
    const bool freed_memory = pool->sweep(idle), freed_recordings = recordings->sweep();
    if (freed_memory || freed_recordings) backend->trim();
  };
  device->queue_->start(device, sweep);
  std::lock_guard lock(known.mutex);
  std::erase_if(known.devices, [](const auto& other) { return other.expired(); });
  known.devices.push_back(device);
  return device;
}

std::vector<std::shared_ptr<Device>> Device::all() {
  std::vector<std::shared_ptr<Device>> devices;
  if (forked) return devices;
  std::lock_guard lock(registry().mutex);
  for (const auto& weak : registry().devices) {
    if (auto device = weak.lock()) devices.push_back(std::move(device));
  }
  return devices;
}

Device::~Device() {
  queue_->stop();
  workspace_.pool->close();
}

Device::Stats Device::stats() const {
  refuse_if_forked();
  queue_->poll();
  const Pool::Usage usage = workspace_.pool->usage();
  return {dispatches_, barriers_placed_, submissions_, usage.in_use, usage.pooled};
}

// Memory

// Before the one retry, this waits for running work, which may hold the last references to dropped
// buffers, and empties every device's pool, since devices may draw on the same memory.
template <class Allocate>
auto Device::retry_if_out_of_memory(Waiter& waiter, Allocate allocate) {
  try {
    return allocate();
  } catch (const Error& error) {
    if (error.code() != Errc::OutOfMemory) throw;
  }
  queue_->wait_for_running(waiter);
  const auto devices = all();
  waiter.unlocked([&] {
    for (const auto& device : devices) device->workspace_.pool->empty();
  });
  return allocate();
}

Span Device::allocate(size_t nbytes, bool zeroed, Waiter& waiter) {
  check_usable();
  Pool& pool = *workspace_.pool;
  pool.check_size(nbytes);
  Span span{pool.reuse(nbytes, Placement::Device), 0, nbytes};
  const auto fresh = [&] { span.buffer = pool.allocate(nbytes, Placement::Device); };
  if (!span.buffer) retry_if_out_of_memory(waiter, [&] { waiter.unlocked(fresh); });
  if (zeroed && !span.buffer->memory.zeroed)
    transfer(*backend_, {span, {}, {}}, nullptr, true, waiter);
  return span;
}

void Device::empty_cache(Waiter& waiter) {
  queue().poll();
  waiter.unlocked([&] {
    workspace_.arena.close();
    workspace_.recordings->clear();
    workspace_.pool->empty();
  });
}

Span Device::import(Shared memory, bool on_host, size_t nbytes, bool read_only,
                    std::shared_ptr<void> owner, std::optional<uintptr_t> producer) {
  check_usable();
  const Memory imported =
      on_host ? backend_->import(static_cast<std::byte*>(memory.data) + memory.offset, nbytes,
                                 read_only)
              : backend_->adopt(memory, nbytes);
  // After `__dlpack__`, only our transfer stream waits for the producer. Our kernels must too.
  if (!on_host && info().stream) backend_->follow(producer.value_or(info().stream));
  return {workspace_.pool->wrap(imported, read_only, std::move(owner)), 0, nbytes};
}

Shared Device::share(const Span& span, std::optional<uintptr_t> stream, Waiter& waiter) {
  check_usable();
  if (stream && *stream) {
    queue_->wait_for_writers_to_start(span, waiter);
    lead(*stream, waiter);
  } else if (stream) {
    Queue::HostAccess access(*queue_, span, false);
    access.wait_for_writers(waiter);
    if (!span.buffer->read_only) access.wait_for_readers(waiter);
  }
  queue_->throw_unreported();
  span.buffer->shared = true;
  Shared shared = backend_->share(span.buffer->memory);
  shared.offset += span.offset;
  return shared;
}

void Device::read(const View& view, std::byte* to, bool ordered, Waiter& waiter) {
  check_usable();
  std::optional<Queue::HostAccess> access;
  if (ordered) {
    access.emplace(*queue_, view, false).wait_for_writers(waiter);
    if (const auto stream = foreign_stream()) backend_->follow(*stream);
  }
  queue_->throw_unreported();
  transfer(*backend_, view, to, false, waiter);
}

void Device::check_write(const View& view, bool ordered) {
  check_usable();
  if (const char* reason = view.unwritable()) {
    fail(Errc::Bind, "this tensor is ", reason, "; copy it with dev.tensor() to write to it");
  }
  if (ordered && workspace_.open_ranges.overlaps(view)) {
    fail(Errc::State,
         "an open command buffer binds these bytes, and this write would overtake its "
         "work; commit it first, or write before recording");
  }
}

bool Device::write(const View& view, const std::byte* from, bool ordered, Waiter& waiter) {
  check_write(view, ordered);
  if (view.nbytes == 0) return true;
  {
    // With nothing to wait for, write in place. Otherwise end the access, and queue the write.
    std::optional<Queue::HostAccess> access;
    if (!ordered || (access.emplace(*queue_, view, true).is_first() && !foreign_stream())) {
      transfer(*backend_, view, const_cast<std::byte*>(from), true, waiter);
      return true;
    }
  }
  if (view.strides) return false;
  stage(view, from, waiter);
  return true;
}

void Device::stage(const Span& span, const std::byte* from, Waiter& waiter) {
  make_room(waiter);
  const Span staged =
      retry_if_out_of_memory(waiter, [&] { return workspace_.arena.reserve(span.nbytes); });
  copy_or_clear(staged.buffer->memory.host + staged.offset, from, span.nbytes, waiter);
  Recorder recorder(workspace_, Barriers::Auto);
  recorder.copy({staged, {}, {}}, {span, {}, {}});
  Step step{.work = {.batch = recorder.take(), .prepared = {}, .values = {}},
            .staged_bytes = span.nbytes};
  enqueue({&step, 1}, waiter);
}

TensorSupport Device::tensor_support(const TensorLayout& layout) {
  check_usable();
  return backend_->tensor_support(layout);
}

View Device::native_tensor(const View& plain, const TensorLayout& layout) {
  check_usable();
  auto tensor = backend_->make_tensor(plain.buffer->memory, plain.offset, layout);
  if (!tensor) {
    tensor = std::make_unique<NativeTensor>();
    tensor->resource_id = ++registry().last_tensor;
  }
  tensor->layout = layout;
  tensor->offset = plain.offset;
  return tensors_->add(plain, std::move(tensor));
}

// Kernels

bool Device::has_executable(const std::string& key) const {
  check_usable();
  std::lock_guard lock(mutex_);
  return executables_.contains(key);
}

void Device::load(const std::string& key, std::string_view image, const std::string& entry,
                  Signature signature, bool fast_math, Waiter& waiter) {
  check_usable();
  signature.lay_out();
  waiter.unlocked([&] {
    auto executable = backend_->load(image, entry, signature, fast_math);
    std::lock_guard lock(mutex_);
    executables_.try_emplace(key, std::move(executable));
  });
}

const Pipeline& Device::add_pipeline(const std::string& key, std::string name, Signature signature,
                                     std::vector<Site> sites) {
  signature.lay_out();
  std::lock_guard lock(mutex_);
  const Executable& executable = *executables_.at(key);
  signature.shared_bytes = std::max(signature.shared_bytes, executable.shared_bytes);
  return pipelines_.emplace_back(
      Pipeline{id(), uint32_t(pipelines_.size()), std::move(name), std::move(signature),
               std::move(sites), executable.max_threads, executable.simd_width, &executable});
}

const Pipeline& Device::pipeline(uint32_t id) const {
  refuse_if_forked();
  std::lock_guard lock(mutex_);
  return pipelines_.at(id);
}

// Work

EventRef Device::event() {
  check_usable();
  return std::make_shared<Event>(concat("event ", ++registry().last_event));
}

std::shared_ptr<Prepared> Device::prepare(std::shared_ptr<const Batch> batch, Reuse reuse) {
  // The result shares ownership of this, so the backend and the batch outlive the prepared object.
  struct Kept {
    std::shared_ptr<Backend> backend;
    std::shared_ptr<const Batch> batch;
    std::shared_ptr<Prepared> prepared;
  };
  if (batch->commands.empty()) return nullptr;
  const auto kept =
      owned_by_this_process(new Kept{backend_, batch, backend_->prepare(*batch, reuse)});
  if (!kept->prepared || kept->prepared->follows_moves) kept->batch = nullptr;
  return {kept, kept->prepared.get()};
}

std::optional<uintptr_t> Device::foreign_stream() const {
  if (!info().stream) return std::nullopt;
  const auto found = foreign_streams.find(id());
  return found == foreign_streams.end() ? std::nullopt : std::optional(found->second);
}

std::optional<uintptr_t> Device::order_with(std::optional<uintptr_t> stream) {
  const auto before = foreign_stream();
  if (stream) {
    foreign_streams[id()] = *stream;
  } else {
    foreign_streams.erase(id());
  }
  return before;
}

void Device::lead(uintptr_t stream, Waiter& waiter) {
  bool led = backend_->lead(stream, {});
  while (!led) waiter.sleep([&](auto longest) { led = backend_->lead(stream, longest); });
}

void Device::make_room(Waiter& waiter, bool may_be_held) {
  check_usable();
  queue_->make_room(waiter);
  if (!foreign_stream()) return;
  const auto obstacle = may_be_held ? "an event or a Deferred" : queue_->obstacle();
  if (!obstacle) return;
  fail(Errc::State,
       "work inside ordered_with must start at once, but this would wait on the host "
       "for ",
       *obstacle, "; submit it outside the block");
}

JobRef Device::enqueue(std::span<Step> steps, Waiter& waiter) {
  if (steps[0].work.stream) {
    // The other library may have filled its stream, and the launch then blocks in the driver.
    JobRef job;
    waiter.unlocked([&] { job = queue_->submit(steps); });
    return job;
  }
  const auto stream = foreign_stream();
  if (!stream) return queue_->submit(steps);
  backend_->follow(*stream);
  JobRef job = queue_->submit(steps);
  queue_->wait_for_start(*job, waiter);
  lead(*stream, waiter);
  return job;
}

JobRef Device::submit(std::span<Step> steps, Waiter& waiter) {
  std::shared_ptr<Profile> profile;
  if (profiled_.load(std::memory_order_relaxed)) {
    std::lock_guard lock(mutex_);
    profile = profile_;
  }
  uint64_t dispatches = 0, barriers = 0;
  for (Step& step : steps) {
    if (!step.work.batch) continue;
    if (profile) {
      step.work.batch =
          flatten(workspace_, std::static_pointer_cast<const Recording>(step.work.batch));
      step.work.prepared = nullptr;
      step.profile = profile;
    }
    dispatches += step.work.batch->dispatches;
    barriers += step.work.batch->barriers;
  }
  JobRef job = enqueue(steps, waiter);
  dispatches_.fetch_add(dispatches, std::memory_order_relaxed);
  barriers_placed_.fetch_add(barriers, std::memory_order_relaxed);
  submissions_.fetch_add(1, std::memory_order_relaxed);
  return job;
}

std::shared_ptr<Profile> Device::set_profile(std::shared_ptr<Profile> profile) {
  refuse_if_forked();
  std::lock_guard lock(mutex_);
  profiled_ = profile != nullptr;
  return std::exchange(profile_, std::move(profile));
}

bool Device::synchronize(Waiter& waiter) {
  refuse_if_forked();
  if (queue_->is_closed()) check_usable();
  if (!queue_->wait_for_all(waiter)) return false;
  if (const Failure unseen = queue_->take_unreported()) throw *unseen;
  if (!queue_->is_closed()) check_usable();
  return true;
}

bool Device::close(Waiter& waiter) {
  refuse_if_forked();
  if (!queue_->close(waiter)) return false;
  workspace_.arena.close();
  waiter.unlocked([&] { workspace_.pool->close(); });
  return true;
}

}  // namespace ferrule
