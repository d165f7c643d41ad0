#include "core/record/tensor_table.h"

#include "core/base/process.h"

namespace ferrule {

struct TensorTable::Alias : Buffer {
  View plain;
  std::unique_ptr<NativeTensor> owned;  // destroyed before the memory under it
  std::shared_ptr<TensorTable> table;

  static View view_of(const std::shared_ptr<const Alias>& alias) {
    View view = alias->plain;
    view.buffer = alias;
    return view;
  }

  ~Alias() {
    if (shared) plain.buffer->shared = true;
    std::lock_guard lock(table->mutex_);
    table->live_.erase(owned->resource_id);
  }
};

View TensorTable::add(const View& plain, std::unique_ptr<NativeTensor> tensor) {
  const Buffer& parent = *plain.buffer;
  const auto alias = owned_by_this_process(new Alias);
  alias->memory = parent.memory;
  alias->nbytes = parent.nbytes;
  alias->device = parent.device;
  alias->read_only = parent.read_only;
  alias->tensor = tensor.get();
  alias->owned = std::move(tensor);
  alias->table = shared_from_this();
  alias->plain = plain;
  std::lock_guard lock(mutex_);
  live_[alias->owned->resource_id] = alias;
  return Alias::view_of(alias);
}

View TensorTable::find(uint64_t id) const {
  std::unique_lock lock(mutex_);
  const auto found = live_.find(id);
  const std::shared_ptr<const Alias> alias = found == live_.end() ? nullptr : found->second.lock();
  lock.unlock();
  return alias ? Alias::view_of(alias) : View{};
}

}  // namespace ferrule
