#include "bindings/op_scratch.h"

namespace ferrule::python {
namespace {

// By the address of the command buffer's Python object.
std::unordered_map<void*, ScratchLedger> scratch_ledgers;

Span allocate_scratch(Device& device, size_t nbytes) {
  PythonWaiter waiter;
  return device.allocate(nbytes, false, waiter);
}

}  // namespace

ScratchLedger* ScratchLedger::find(nb::handle commands) {
  const auto found = scratch_ledgers.find(commands.ptr());
  return found == scratch_ledgers.end() ? nullptr : &found->second;
}

ScratchLedger& ScratchLedger::of(nb::handle commands) {
  if (ScratchLedger* known = find(commands)) return *known;
  nb::keep_alive_cb(commands, commands.ptr(),
                    [](void* gone) noexcept { scratch_ledgers.erase(gone); });
  return scratch_ledgers[commands.ptr()];
}

bool ScratchLedger::note_dependency(const Span& input, const Span& output) {
  const auto found = spare_after_.find(input.address());
  if (found == spare_after_.end()) return false;
  const size_t spare = found->second;
  if (spares_[spare].buffer.expired()) return false;
  spare_after_[output.address()] = spare;
  return true;
}

Span ScratchLedger::free_after(const Span& result, Span memory) {
  spares_.push_back({memory.buffer, memory.offset, memory.nbytes});
  spare_after_[result.address()] = spares_.size() - 1;
  return memory;
}

Span ScratchLedger::reuse(const Span& source, const Span& result, size_t nbytes) {
  const auto found = spare_after_.find(source.address());
  Span memory = found == spare_after_.end() ? Span{} : spares_[found->second].lock(nbytes);
  if (!memory.buffer) return {};
  spares_[found->second].buffer.reset();
  return free_after(result, std::move(memory));
}

Span ScratchLedger::take(Device& device, const Span& result, size_t nbytes, size_t budget) {
  Span block = unused_.lock(nbytes);
  if (!block.buffer && private_bytes_ + nbytes > budget) {
    if (Span shared = shared_.lock(nbytes); shared.buffer) return shared;
    Span larger = allocate_scratch(device, nbytes);
    shared_ = {larger.buffer, 0, nbytes};
    return larger;
  }
  if (!block.buffer) {
    // Each block doubles the private memory, so that many independent ops make few allocations.
    const size_t size = std::clamp(private_bytes_, nbytes, budget - private_bytes_);
    private_bytes_ += size;  // first, since other threads run during the allocation
    try {
      block = allocate_scratch(device, size);
    } catch (...) {
      private_bytes_ -= size;
      throw;
    }
  }
  unused_ = {block.buffer, block.offset + nbytes, block.nbytes - nbytes};
  block.nbytes = nbytes;
  return free_after(result, std::move(block));
}

}  // namespace ferrule::python
