// One runtime: a backend with its memory, its pipelines and its queue.
#pragma once

#include <atomic>
#include <deque>
#include <unordered_map>

#include "core/base/process.h"
#include "core/queue/queue.h"
#include "core/record/recorder.h"
#include "core/record/tensor_table.h"

namespace ferrule {

struct DeviceOptions {
  Barriers barriers = Barriers::Auto;
  uint64_t shuffle_seed = 0;  // unless 0, the seed for shuffling the commands of each level
};

// Thread-safe. A Device lives until its work has ended, even if nothing else refers to it.
class Device {
 public:
  struct Stats {
    uint64_t dispatches, barriers, submissions, bytes_in_use, bytes_pooled;
  };

  static std::shared_ptr<Device> open(std::shared_ptr<Backend> backend, DeviceOptions options = {});
  static std::vector<std::shared_ptr<Device>> all();
  ~Device();

  uint64_t id() const { return workspace_.device; }
  const DeviceInfo& info() const { return info_; }
  Barriers default_barriers() const { return barriers_; }
  Workspace& workspace() { return workspace_; }
  Queue& queue() {
    refuse_if_forked();
    return *queue_;
  }
  Stats stats() const;
  // Throws if the device is closed, lost or another process's.
  void check_usable() const {
    refuse_if_forked();
    queue_->check_usable();
  }

  // Memory

  Span allocate(size_t nbytes, bool zeroed, Waiter& waiter);
  // Releases all memory that is kept for reuse. It does not wait for this device's work.
  void empty_cache(Waiter& waiter);
  // Wraps another library's memory, on the host or on this device. `owner` keeps that memory alive.
  // Later work follows what the `producer` stream holds now. By default that is DeviceInfo::stream.
  Span import(Shared memory, bool on_host, size_t nbytes, bool read_only,
              std::shared_ptr<void> owner, std::optional<uintptr_t> producer = {});
  // Exports memory to another library. `stream` says how earlier work is ordered before that
  // library's work:
  //   a stream  the stream waits for the earlier writes
  //   0         the host waits for the earlier writes. Since the library may write, the host also
  //             waits for the earlier reads, except reads that an event holds
  //   nullopt   nothing is ordered
  Shared share(const Span& span, std::optional<uintptr_t> stream, Waiter& waiter);
  // If `ordered`, the access takes its turn after queued work. Otherwise it happens at once, and
  // may race with that work. On the host, the view's elements are contiguous in C order.
  void read(const View& view, std::byte* to, bool ordered, Waiter& waiter);
  // Returns false, and writes nothing, for a strided view that has to wait for its turn. Only a
  // kernel can write that, so the caller must submit a copy.
  bool write(const View& view, const std::byte* from, bool ordered, Waiter& waiter);
  // Throws if the view is read-only or, for an `ordered` write, an open command buffer binds it.
  void check_write(const View& view, bool ordered);

  TensorSupport tensor_support(const TensorLayout& layout);
  // `plain` has exactly the layout's bytes, aligned and with room as `tensor_support` asks.
  View native_tensor(const View& plain, const TensorLayout& layout);
  const TensorTable& native_tensors() const { return *tensors_; }

  // Kernels

  bool has_executable(const std::string& key) const;
  void load(const std::string& key, std::string_view image, const std::string& entry,
            Signature signature, bool fast_math, Waiter& waiter);
  // `key` is that of a loaded executable. The result lives as long as the device.
  const Pipeline& add_pipeline(const std::string& key, std::string name, Signature signature,
                               std::vector<Site> sites);
  const Pipeline& pipeline(uint32_t id) const;

  // Work

  EventRef event();
  std::shared_ptr<Prepared> prepare(std::shared_ptr<const Batch> batch, Reuse reuse);
  // Call this before `submit`. It blocks for back-pressure or throws, while the caller can still
  // back out. `may_be_held` says that the work has a wait or a gate, which is refused under
  // `order_with`.
  void make_room(Waiter& waiter, bool may_be_held = false);
  JobRef submit(std::span<Step> steps, Waiter& waiter);
  // Puts each later submission of this thread after the earlier work of another library's `stream`,
  // and before its later work. nullopt turns that off. Returns the previous stream.
  std::optional<uintptr_t> order_with(std::optional<uintptr_t> stream);
  // Later submissions add their timings to `profile`, unless it is null. Returns the old profile.
  std::shared_ptr<Profile> set_profile(std::shared_ptr<Profile> profile);
  // Both return false at the waiter's deadline.
  bool synchronize(Waiter& waiter);
  bool close(Waiter& waiter);

 private:
  friend class Guest;

  Device(std::shared_ptr<Backend> backend, uint64_t id, DeviceOptions options);

  template <class Allocate>
  auto retry_if_out_of_memory(Waiter& waiter, Allocate allocate);
  // Copies `from` into the arena, and queues a copy from there to `span`.
  void stage(const Span& span, const std::byte* from, Waiter& waiter);
  JobRef enqueue(std::span<Step> steps, Waiter& waiter);
  std::optional<uintptr_t> foreign_stream() const;
  // Calls Backend::lead until it succeeds.
  void lead(uintptr_t stream, Waiter& waiter);

  const std::shared_ptr<Backend> backend_;
  const DeviceInfo info_;  // the backend's, within the container's limits
  const Barriers barriers_;
  const std::shared_ptr<SweepTimer> sweep_timer_ = std::make_shared<SweepTimer>();
  Workspace workspace_;
  const std::shared_ptr<TensorTable> tensors_ = std::make_shared<TensorTable>();
  mutable std::mutex mutex_;
  std::unordered_map<std::string, std::unique_ptr<Executable>> executables_;
  std::deque<Pipeline> pipelines_;
  std::shared_ptr<Profile> profile_;
  std::atomic<bool> profiled_ = false;
  std::atomic<uint64_t> dispatches_ = 0, barriers_placed_ = 0, submissions_ = 0;
  const std::shared_ptr<Queue> queue_;
};

}  // namespace ferrule
