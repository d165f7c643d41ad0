// Checks arguments against a kernel's parameters and writes them into an argument block.
#pragma once

#include "core/record/arena.h"
#include "core/record/argument.h"
#include "core/seam/pipeline.h"

namespace ferrule {

// Bytes that a command reads or writes. It owns nothing.
struct Use {
  const BufferRef* buffer;
  size_t offset, nbytes;
  const FootprintRef* footprint;  // null if there are no gaps
  bool writes;

  static Use of(const Span& span, bool writes) {
    const FootprintRef* footprint = span.footprint ? &span.footprint : nullptr;
    return {&span.buffer, span.offset, span.nbytes, footprint, writes};
  }
  Span span() const { return {*buffer, offset, nbytes, footprint ? *footprint : nullptr}; }
};

// One dispatch's arguments. It lives on the stack, and points into what it was given.
struct Marshalled {
  // Refuses arguments that do not suit the kernel. The Launch and dynamic sizes are left unset.
  Marshalled(const Pipeline& pipeline, std::span<const Argument> arguments, Arena& arena);

  Word block[kMaxBlockWords];
  Use uses[kMaxSlots];
  size_t use_count = 0;
  bool has_params = false;

 private:
  void add_scalar(const Pipeline& pipeline, size_t slot, const Argument& argument);
  void add_array(const Pipeline& pipeline, size_t slot, const View& view, uint64_t offset,
                 Argument::Intent intent);
  void add_strided(const Pipeline& pipeline, size_t slot, const View& view, uint64_t offset);
  void add_other_array(const Pipeline& pipeline, size_t slot, std::span<const Argument> arguments,
                       Arena& arena);

  std::vector<View> constants_;
};

// `source`, if given, is the Param expression that `value` came from, for the error message.
Word encode_scalar(const Pipeline& pipeline, size_t slot, const Number& value,
                   const Expression* source = nullptr);

}  // namespace ferrule
