#include "core/record/argument.h"

#include <algorithm>

namespace ferrule {

ArgumentTable::ArgumentTable(std::span<const Argument> arguments, size_t size)
    : arguments_(std::max(arguments.size(), size)), storage_(arguments_.size()) {
  for (size_t slot = 0; slot < arguments.size(); ++slot) set(slot, arguments[slot]);
}

// Storage that no other table refers to is reused, so that binding a slot again allocates nothing.
// The use count is 0 if the slot was never set, and above 1 if a copy of the table shares it.
inline ArgumentTable::Storage& ArgumentTable::unshared_storage(size_t slot) {
  if (storage_[slot].use_count() != 1) storage_[slot] = std::make_shared<Storage>();
  return *storage_[slot];
}

void ArgumentTable::set(size_t slot, const Argument& argument) {
  Storage& storage = unshared_storage(slot);
  Argument& stored = arguments_[slot];
  stored = argument;
  if (argument.view) {
    storage.view = *argument.view;
    stored.view = &storage.view;
  } else {
    storage.view.buffer.reset();
  }
  if (argument.param) {
    storage.param = *argument.param;
    stored.param = &storage.param;
  }
  storage.bytes.assign(argument.bytes.begin(), argument.bytes.end());
  stored.bytes = storage.bytes;
}

}  // namespace ferrule
