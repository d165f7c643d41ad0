#include "core/api/guest.h"

#include "core/queue/fault.h"

namespace ferrule {
namespace {

// Sleeps as another Waiter does, but never abandons the wait.
class Uninterrupted final : public Waiter {
 public:
  explicit Uninterrupted(Waiter& inner) : inner_(inner) {}
  void unlocked(const std::function<void()>& slow) override { inner_.unlocked(slow); }

 private:
  Waiter& inner_;
};

}  // namespace

Guest::Guest(std::shared_ptr<Device> device, bool on_host, uintptr_t stream)
    : device_(std::move(device)), on_host_(on_host), stream_(stream) {
  device_->check_usable();
  // This also retires the work that has ended.
  if (const auto obstacle = device_->queue().obstacle()) {
    fail(Errc::State,
         "work on another library's tensors must start at once, but this device's queue waits for ",
         *obstacle, "; release that first");
  }
  if (!stream_) return;
  if (const Failure failure = device_->queue().take_unreported()) throw *failure;
  if (const std::optional<Fault> fault = device_->backend_->take_captured_fault()) {
    std::lock_guard lock(device_->mutex_);
    const auto& all = device_->pipelines_;
    throw describe_fault(*fault, fault->pipeline < all.size() ? &all[fault->pipeline] : nullptr);
  }
  is_captured_ = device_->backend_->is_capturing(stream_);
}

Guest::~Guest() {
  if (!held_.empty() && !forked) device_->backend_->release_all(held_);
}

// Unlike an import, the buffer is in none of the pool's tables, which keeps it cheap.
BufferRef Guest::borrow(Shared memory, size_t nbytes, bool read_only) {
  Backend& backend = *device_->backend_;
  const auto buffer = std::make_shared<Buffer>();
  buffer->memory = on_host_ ? backend.import(static_cast<std::byte*>(memory.data) + memory.offset,
                                             nbytes, read_only)
                            : backend.adopt(memory, nbytes);
  if (buffer->memory.handle) held_.push_back(buffer->memory);
  buffer->nbytes = nbytes;
  buffer->device = device_->id();
  buffer->read_only = read_only;
  return buffer;
}

void Guest::run(Step step, Waiter& waiter) const {
  if (step.work.batch->commands.empty()) return;
  step.work.stream = stream_;
  if (!stream_) step.work.awaited_by = std::this_thread::get_id();
  if (is_captured_) return capture(step, waiter);
  device_->make_room(waiter);
  Uninterrupted patient(waiter);
  const JobRef job = device_->submit({&step, 1}, patient);
  Queue& queue = device_->queue();
  if (!stream_) {
    queue.wait(*job, patient);
    // Any other job's error is for the thread that waits for that job.
    if (job->failure) queue.report(*job);
    return;
  }
  queue.wait_for_start(*job, patient);
  Backend& backend = *device_->backend_;
  for (bool launched = backend.flush({}); !launched;) {
    patient.sleep([&](auto longest) { launched = backend.flush(longest); });
  }
}

void Guest::capture(Step& step, Waiter& waiter) const {
  if (step.prints()) {
    fail(Errc::State, "a kernel that prints cannot be captured in a CUDA graph; remove the print");
  }
  // The graph cannot wait for a submission, which may be writing constants that the work reads.
  device_->queue().wait_for_running(waiter);
  const auto owner =
      std::make_shared<const std::pair<std::shared_ptr<Device>, Step>>(device_, step);
  device_->backend_->capture(step.work, owner);
}

}  // namespace ferrule
