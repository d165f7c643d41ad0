// Hands out the ops' scratch memory, by the rules in ferrule/ops/_scratch.py.
#pragma once

#include <optional>
#include <unordered_map>

#include "bindings/objects.h"

namespace ferrule::python {

// The scratch memory of one command buffer. It owns none that it hands out: the commands that use a
// buffer keep it alive. Guarded by the GIL, which only `take` releases.
class ScratchLedger {
 public:
  // The ledger of this command buffer, which goes away with it. `find` gives null if there is none.
  static ScratchLedger& of(nb::handle commands);
  static ScratchLedger* find(nb::handle commands);

  // Scratch memory that is free once `input` has been written is then free after `output` too.
  // Returns whether there is any.
  bool note_dependency(const Span& input, const Span& output);

  // These two give memory for one use of an op, which is free again once `result` has been written.
  // `reuse` takes that of an earlier op on which `source` depends, or else has a null buffer.
  Span reuse(const Span& source, const Span& result, size_t nbytes);
  // Once the private memory would pass `budget` bytes, `take` gives the buffer that ops share.
  Span take(Device& device, const Span& result, size_t nbytes, size_t budget);

  // For a caller that plans the memory itself. An op takes `lent` if that is large enough.
  Span lent;
  // While this has a value, ops record nothing, and only raise it to the bytes that they need.
  std::optional<size_t> measured;

 private:
  struct Piece {
    std::weak_ptr<const Buffer> buffer;  // empty once a spare has been reused
    size_t offset = 0, nbytes = 0;

    // The whole piece, if it still exists and has at least `least` bytes.
    Span lock(size_t least) const {
      return nbytes >= least ? Span{buffer.lock(), offset, nbytes} : Span{};
    }
  };

  Span free_after(const Span& result, Span memory);

  std::vector<Piece> spares_;
  // Maps a tensor's address to the spare that is free once the tensor has been written.
  std::unordered_map<uint64_t, size_t> spare_after_;
  Piece unused_;  // what is left of the newest block of private memory
  Piece shared_;
  size_t private_bytes_ = 0;
};

}  // namespace ferrule::python
