// Validates a dispatch against Metal's rules, and turns it into a Command.
#include <numeric>

#include "commands.h"
#include "tensor.h"

namespace sim {
namespace {

Extent extent_of(MTLSize size) { return {size.width, size.height, size.depth}; }

void check_geometry(const Extent& counts, const Extent& group, const Pipeline& pipeline) {
  for (size_t axis = 0; axis < 3; ++axis) {
    require(counts[axis] > 0 && counts[axis] <= UINT32_MAX, "a grid of ", counts[axis], " on axis ",
            axis, " is empty or beyond 32 bits");
    require(group[axis] > 0 && group[axis] <= kMaxThreads, "a group of ", group[axis], " on axis ",
            axis, " is empty or too large");
  }
  const uint64_t threads = group[0] * group[1] * group[2];
  require(threads <= pipeline.max_threads, "a group of ", threads,
          " threads is too large for a pipeline of ", pipeline.max_threads);
  require(!pipeline.required_group.width || group == extent_of(pipeline.required_group),
          "a group is not of the size that its pipeline requires");
}

// Classic Metal has no residency set to map a buffer, so its kernels take the host's mapping.
void* pointer_to(const Storage& storage, uint64_t address, const Recording& recording) {
  return (recording.is_classic ? storage.host : storage.gpu) + (address - storage.address);
}

// Returns the pointer that the kernel gets for a slot. As in Metal, only the address is captured at
// encoding; the memory is read when the command runs.
void* resolve(const Kernel& kernel, unsigned slot, uint64_t entry, Recording& recording) {
  const Slot& declared = kernel.slots[slot];
  const auto rule = [&](bool kept, const char* otherwise) {
    require(kept, "slot ", slot, " of ", kernel.name, " is ", otherwise);
  };
  rule(entry != 0, "unbound");
  rule((entry >= Dispatch::kResource) == (declared.tensor_rank > 0), "of the wrong kind");
  if (declared.tensor_rank) {
    const std::shared_ptr<Tensor> tensor = Tensor::with_id(entry - Dispatch::kResource);
    rule(tensor != nullptr, "no live tensor");
    rule(tensor->view.rank == declared.tensor_rank && tensor->view.type == declared.tensor_type,
         "a tensor of another rank or type");
    recording.resources.insert({tensor, tensor->storage});
    return &tensor->view;
  }
  if (entry & Dispatch::kInline) {
    auto& bytes = *reinterpret_cast<std::vector<std::byte>*>(entry - Dispatch::kInline);
    rule(bytes.size() >= declared.size, "shorter than its type");
    return bytes.data();
  }
  rule(entry % declared.alignment == 0, "misaligned");
  const std::shared_ptr<Storage> storage = Storage::at(entry);
  rule(storage != nullptr, "in no live buffer");
  recording.resources.insert(storage);
  return pointer_to(*storage, entry, recording);
}

// Turns the addresses that a running kernel finds in memory into pointers. An address that the
// kernel may not use gives a pointer that faults.
class Reach {
 public:
  Reach(Recording& recording, size_t dispatch) : recording_(recording), dispatch_(dispatch) {}
  ~Reach() {
    for (const auto& storage : held_) --storage->in_flight;
  }

  void* operator()(uint64_t address, bool writes) {
    for (const Known& known : known_) {
      if (known.address == address && known.writes == writes) return known.pointer;
    }
    void* pointer = reinterpret_cast<void*>(kUnmapped);
    const std::shared_ptr<Storage> storage = Storage::at(address);
    if (storage && recording_.may_reach(*storage, dispatch_, writes)) {
      ++held_.emplace_back(storage)->in_flight;
      recording_.reached.insert(storage);
      pointer = pointer_to(*storage, address, recording_);
    }
    if (known_.size() < kMostKnown) known_.push_back({address, writes, pointer});
    return pointer;
  }

 private:
  static constexpr uintptr_t kUnmapped = 0x1000;
  static constexpr size_t kMostKnown = 64;
  struct Known {
    uint64_t address;
    bool writes;
    void* pointer;
  };

  Recording& recording_;
  const size_t dispatch_;
  std::vector<Known> known_;
  std::vector<std::shared_ptr<Storage>> held_;
};

}  // namespace

void Dispatch::set_threadgroup_memory(NSUInteger length, NSUInteger index) {
  require(index < kSlots, "there is no threadgroup slot ", index);
  require(length % 16 == 0 && length <= kThreadgroupBytes, "threadgroup memory of ", length,
          " bytes is too large or not a multiple of 16");
  threadgroup_bytes[index] = static_cast<uint32_t>(length);
}

void Dispatch::set_groups(MTLSize groups, MTLSize group) {
  counts = extent_of(groups);
  grid = {{groups.width * group.width, groups.height * group.height, groups.depth * group.depth},
          extent_of(group)};
}

void Dispatch::set_threads(MTLSize threads, MTLSize group) {
  counts = extent_of(threads);
  grid = {counts, extent_of(group)};
}

Command Dispatch::command(const std::vector<uint64_t>& slots, Recording& recording) const {
  require(pipeline && !pipeline->released, "a dispatch has no live pipeline");
  const Kernel& kernel = *pipeline->kernel;
  check_geometry(counts, grid.group, *pipeline);
  const size_t shared =
      std::accumulate(threadgroup_bytes.begin(), threadgroup_bytes.end(), pipeline->static_bytes());
  require(shared <= kThreadgroupBytes, kernel.name, " has ", shared,
          " bytes of threadgroup memory, above ", kThreadgroupBytes);

  Bindings bindings{};
  for (unsigned slot = 0; slot < kSlots; ++slot) {
    require(!(kernel.threadgroup_slots >> slot & 1) || threadgroup_bytes[slot], "threadgroup slot ",
            slot, " of ", kernel.name, " has no length");
    if (!kernel.slots[slot].alignment) continue;
    bindings.buffer[slot] = resolve(kernel, slot, slot < slots.size() ? slots[slot] : 0, recording);
  }
  return {MTLStageDispatch, [&kernel, &recording, bindings, lengths = threadgroup_bytes,
                             grid = grid, number = recording.dispatches++](Random& random) {
            if (recording.is_classic ? controls.broken_classic : controls.broken_metal4) return;
            Reach reach(recording, number);
            recording.products +=
                run_grid(kernel, bindings, lengths, grid, std::ref(reach), random);
          }};
}

}  // namespace sim
