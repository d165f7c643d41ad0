#include "core/record/argument.h"

#include <algorithm>

namespace ferrule {

ArgumentTable::ArgumentTable(std::span<const Argument> arguments, size_t size)
    : arguments_(std::max(arguments.size(), size)), held_(arguments_.size()) {
  for (size_t slot = 0; slot < arguments.size(); ++slot) set(slot, arguments[slot]);
}

void ArgumentTable::set(size_t slot, const Argument& argument) {
  // A copy of this table may share the entry. Otherwise it is reused, so a bind allocates nothing.
  if (held_[slot].use_count() != 1) held_[slot] = std::make_shared<Held>();
  Held& held = *held_[slot];
  Argument& mine = arguments_[slot] = argument;
  if (argument.view) {
    mine.view = &(held.view = *argument.view);
  } else {
    held.view.buffer.reset();
  }
  if (argument.param) mine.param = &(held.param = *argument.param);
  held.bytes.assign(argument.bytes.begin(), argument.bytes.end());
  mine.bytes = held.bytes;
}

}  // namespace ferrule
