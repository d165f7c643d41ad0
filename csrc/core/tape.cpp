#include "core/tape.h"

namespace ferrule {
namespace {

std::string describe(const View& view) {
  if (!view.dtype) return concat("a buffer of ", view.nbytes, " bytes");
  std::string shape;
  for (uint64_t extent : view.shape) shape += concat(shape.empty() ? "" : ", ", extent);
  return concat(info(*view.dtype).name, "[", shape, "]");
}

bool holds(const Span& outer, const Span& inner) {
  return outer.begin() <= inner.begin() && inner.end() <= outer.end();
}

void check_move(const Tape::Move& move, const Recording& recording, uint64_t device) {
  const View &from = *move.from, &to = *move.to;
  if (from.buffer->device != device || to.buffer->device != device) {
    fail(Errc::Bind, "rebind was given a tensor of another device; copy it to this one first");
  }
  if (from.dtype != to.dtype || from.shape != to.shape || from.nbytes != to.nbytes) {
    fail(Errc::Bind, "rebind cannot move ", describe(from), " to ", describe(to),
         "; the new tensor must have the same dtype and shape");
  }
  if (from.nbytes && !recording.uses(from)) {
    fail(Errc::Bind, "the tape binds nothing inside this ", describe(from),
         "; pass the tensor that it uses now");
  }
  for (const Range& range : recording.ranges) {
    if (!range.overlaps(from) || holds(from, range)) continue;
    fail(Errc::Bind, "a binding of ", range.nbytes, " bytes straddles the edge of this ",
         describe(from), "; rebind a tensor that holds all of it");
  }
}

// Moved tensors must still meet the op's rule, or it would read what it has already overwritten.
template <class Moved>
void check_overlaps(const Recording& recording, Moved moved) {
  for (const Command& command : recording.commands) {
    if (!command.pipeline || command.pipeline->signature.origin == Origin::User) continue;
    const Signature& kernel = command.pipeline->signature;
    struct Array {
      Span before, after;
      bool written;
      size_t element_bytes;
    };
    std::vector<Array> arrays;
    for (const Parameter& parameter : kernel.parameters) {
      if (!parameter.is_array()) continue;
      const auto [id, writes] = recording.bindings_of(command)[arrays.size()];
      const Span& span = recording.ranges[id];
      const Array next{span, moved(span), bool(writes), info(parameter.dtype).size};
      for (const Array& other : arrays) {
        const bool meet = next.after.overlaps(other.after) && !next.before.overlaps(other.before);
        const bool in_place =
            kernel.origin == Origin::ElementwiseOp && next.after.begin() == other.after.begin() &&
            next.after.nbytes == other.after.nbytes && next.element_bytes == other.element_bytes;
        if (!meet || in_place || !(next.written || other.written)) continue;
        fail(Errc::Bind, "this rebind would make the output of the op's kernel '", command.name(),
             "' overlap another of its tensors; keep them apart, and swap two tensors in one call, "
             "as in rebind([(a, b), (b, a)])");
      }
      arrays.push_back(next);
    }
  }
}

}  // namespace

Tape::Tape(std::shared_ptr<Device> device, std::shared_ptr<const Recording> recording)
    : device_(std::move(device)), state_{std::move(recording)} {}

std::shared_ptr<const Recording> Tape::recording() const {
  refuse_if_forked();
  std::lock_guard lock(mutex_);
  return state_.recording;
}

JobRef Tape::replay(std::span<const std::string_view> names, std::span<const Number> values,
                    Waiter& waiter) {
  device_->check_usable();
  std::unique_lock lock(mutex_);
  State state = state_;
  lock.unlock();

  state.recording->check_names(names);
  const auto lookup = [&](const std::string& name) {
    return values[std::ranges::find(names, name) - names.begin()];
  };
  std::vector<Word> filled = state.recording->evaluate(lookup, device_->info().limits);
  if (!state.prepared) {
    waiter.unlocked([&] { state.prepared = device_->prepare(state.recording, Reuse::Tape); });
    std::lock_guard relock(mutex_);
    if (state_.recording == state.recording) state_.prepared = state.prepared;
  }
  device_->make_room(waiter);
  const size_t staged_bytes = filled.size() * sizeof(Word);
  Step step{.work = {std::move(state.recording), std::move(*state.prepared), std::move(filled)},
            .staged_bytes = staged_bytes};
  return device_->submit({&step, 1}, waiter);
}

void Tape::rebind(std::span<const Move> moves) {
  device_->check_usable();
  std::lock_guard lock(mutex_);
  std::map<uint64_t, Move> by_end;
  for (const Move& move : moves) {
    check_move(move, *state_.recording, device_->id());
    if (move.from->nbytes == 0) continue;
    const auto next = by_end.upper_bound(move.from->begin());
    if (next != by_end.end() && next->second.from->overlaps(*move.from)) {
      fail(Errc::Bind, "two of the tensors to rebind overlap; give each byte one new place");
    }
    by_end.emplace(move.from->end(), move);
  }
  const auto moved = [&](const Span& span) -> Span {
    const auto found = by_end.upper_bound(span.begin());
    if (found == by_end.end() || !found->second.from->overlaps(span)) return span;
    const auto [from, to] = found->second;
    return {to->buffer, to->offset + size_t(span.begin() - from->begin()), span.nbytes};
  };
  check_overlaps(*state_.recording, moved);
  Recorder recorder(device_->workspace(), Barriers::Auto);
  recorder.append(*state_.recording, {.span = moved});
  state_ = {recorder.take()};
}

}  // namespace ferrule
