#include "core/record/rebinding.h"

#include <numeric>

#include "core/record/tensor_table.h"

namespace ferrule {
namespace {

// Building the index costs about as much as this many passes over the tape.
constexpr size_t kPassesBeforeIndex = 8;

std::string describe(const View& view) {
  if (!view.dtype) return concat("a buffer of ", view.nbytes, " bytes");
  std::string shape;
  for (uint64_t extent : view.shape) shape += concat(shape.empty() ? "" : ", ", extent);
  return concat(info(*view.dtype).name, "[", shape, "]");
}

std::string describe_strides(const View& view) {
  if (!view.strides) return "is contiguous";
  std::string strides;
  for (uint64_t stride : view.strides->by_axis) {
    strides += concat(strides.empty() ? "" : ", ", stride * info(*view.dtype).size);
  }
  return concat("has strides (", strides, ")");
}

void check_move(const Move& move, uint64_t device) {
  const View &from = *move.from, &to = *move.to;
  if (from.buffer->device != device || to.buffer->device != device) {
    fail(Errc::Bind, "rebind was given a tensor of another device; copy it to this one first");
  }
  if (from.dtype != to.dtype || from.shape != to.shape ||
      from.element_bytes() != to.element_bytes()) {
    fail(Errc::Bind, "rebind cannot move ", describe(from), " to ", describe(to),
         "; the new tensor must have the same dtype and shape");
  }
  if (from.strides && to.strides ? from.strides->by_axis != to.strides->by_axis
                                 : from.strides != to.strides) {
    fail(Errc::Bind, "rebind needs equal strides, but the old ", describe(from), " ",
         describe_strides(from), " and the new one ", describe_strides(to),
         "; take the same view of another tensor, or record the tape again");
  }
}

// The moves of one rebind, checked against each other.
class Moves {
 public:
  Moves(std::span<const Move> moves, uint64_t device) : moves_(moves) {
    for (const Move& move : moves) {
      check_move(move, device);
      if (move.from->nbytes == 0) continue;
      if (first_in(*move.from)) {
        fail(Errc::Bind, "two of the tensors to rebind overlap; give each byte one new place");
      }
      sources_.insert(move.from->begin(), move.from->end(), &move);
    }
  }

  // The ranges among `ids` that move. Throws if a range is only partly inside a move's source, or
  // if a source contains no range.
  std::vector<uint32_t> moving(const std::vector<Range>& ranges, std::vector<uint32_t> ids) const {
    std::vector<bool> used(moves_.size());
    std::erase_if(ids, [&](uint32_t id) {
      const Move* move = first_in(ranges[id]);
      if (!move) return true;
      if (!move->from->holds(ranges[id])) {
        fail(Errc::Bind, "a binding of ", ranges[id].nbytes, " bytes straddles the edge of this ",
             describe(*move->from), "; rebind a tensor that holds all of it");
      }
      used[move - moves_.data()] = true;
      return false;
    });
    for (size_t n = 0; n < moves_.size(); ++n) {
      if (used[n] || moves_[n].from->nbytes == 0) continue;
      fail(Errc::Bind, "the tape binds nothing inside this ", describe(*moves_[n].from),
           "; pass the tensor that it uses now");
    }
    return ids;
  }

  // Where `span` lies after the moves.
  Span operator()(const Span& span) const {
    const Move* move = first_in(span);
    if (!move) return span;
    const auto [from, to] = *move;
    return {to->buffer, to->offset + size_t(span.begin() - from->begin()), span.nbytes,
            span.footprint};
  }

 private:
  // The move with the lowest address whose source has a byte of `span`, or null.
  const Move* first_in(const Span& span) const {
    const Move* first = nullptr;
    sources_.for_each_in(span.begin(), span.end(), [&](const Move* move) {
      if (!first && move->from->shares_a_byte(span)) first = move;
    });
    return first;
  }

  std::span<const Move> moves_;
  IntervalTree<const Move*> sources_;
};

void check_moved(const Span& span, size_t alignment, bool writes) {
  if (writes && span.buffer->read_only) {
    fail(Errc::Bind, "the tape writes that memory, but the new tensor is read-only");
  }
  if (span.nbytes && span.address() % alignment) {
    fail(Errc::Bind, "the tape uses that memory in units of ", alignment,
         " bytes, and byte offset ", span.offset,
         " of the new tensor's buffer is not aligned for that; move the tensor, or record the ",
         "tape again");
  }
}

void check_moved_tensor(const Span& from, const Span& to) {
  const NativeTensor* tensor = native_tensor_of(to);
  if (tensor && tensor->layout == from.buffer->tensor->layout) return;
  fail(Errc::Bind, "the tape gives that memory to an fr.TensorArg, so it can move only to a ",
       "native tensor of the same shape and type; rebind the native tensor itself");
}

// One array of a dispatch.
struct MovedArray {
  const Span* before;
  Span after;
  bool written;
  size_t element_bytes;
  std::span<const Word> layout;  // its words in the argument block, after its address
};

// A rebind must not make an op's output overlap its other tensors (see Origin), or the op could
// read what it has already overwritten.
void check_op_overlap(const Command& command, const MovedArray& a, const MovedArray& b) {
  const bool meet = a.after.shares_a_byte(b.after) && !a.before->shares_a_byte(*b.before);
  const bool in_place = command.pipeline->signature.origin == Origin::ElementwiseOp &&
                        a.after.begin() == b.after.begin() && a.element_bytes == b.element_bytes &&
                        std::ranges::equal(a.layout, b.layout);
  if (!meet || in_place || !(a.written || b.written)) return;
  fail(Errc::Bind, "this rebind would make the output of the op's kernel '", command.name(),
       "' overlap another of its tensors; keep them apart, and swap two tensors in one call, "
       "as in rebind([(a, b), (b, a)])");
}

// `arrays` is scratch space, reused between calls to save an allocation for each command.
void check_command(const Recording& recording, const Command& command, const Moves& moved,
                   std::vector<MovedArray>& arrays) {
  const std::span<const Binding> bindings = recording.bindings_of(command);
  if (!command.pipeline) {
    const size_t unit = command.kind == Command::Kind::Fill
                            ? recording.block(command)[offsetof(FillArgs, width) / sizeof(Word)]
                            : 1;
    return check_moved(moved(recording.ranges[bindings.back().range]), unit, true);
  }
  const Signature& kernel = command.pipeline->signature;
  arrays.clear();
  for (const Parameter& parameter : kernel.parameters) {
    if (!parameter.is_array()) continue;
    const auto [id, writes] = bindings[arrays.size()];
    const Span& span = recording.ranges[id];
    MovedArray next{&span, moved(span), bool(writes), info(parameter.dtype).size,
                    recording.block(command).subspan(parameter.word + 1, parameter.words() - 1)};
    if (kernel.origin == Origin::Op || kernel.origin == Origin::ElementwiseOp) {
      for (const MovedArray& other : arrays) check_op_overlap(command, next, other);
    }
    if (parameter.kind == Parameter::Kind::Tensor) check_moved_tensor(span, next.after);
    check_moved(next.after, std::max<size_t>(next.element_bytes, parameter.alignment), writes);
    arrays.push_back(std::move(next));
  }
}

std::vector<uint32_t> all_below(size_t count) {
  std::vector<uint32_t> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

}  // namespace

Rebinding::Rebinding(Recording recording, uint64_t device)
    : recording_(std::move(recording)), device_(device), old_begins_(begins()) {}

std::vector<uint64_t> Rebinding::begins() const {
  std::vector<uint64_t> all;
  all.reserve(recording_.ranges.size());
  for (const Range& range : recording_.ranges) all.push_back(range.begin());
  return all;
}

Rebinding::Index::Index(const Recording& recording)
    : keys(recording.ranges.size()), users(recording.ranges.size()) {
  for (uint32_t id = 0; id < keys.size(); ++id) {
    const Range& range = recording.ranges[id];
    if (range.nbytes) keys[id] = places.insert(range.begin(), range.end(), id);
  }
  for (uint32_t index = 0; index < recording.commands.size(); ++index) {
    for (const Binding binding : recording.bindings_of(recording.commands[index])) {
      users[binding.range].push_back(index);
    }
  }
}

std::vector<uint32_t> Rebinding::ranges_near(std::span<const Move> moves) {
  if (!index_ && ++calls_ > kPassesBeforeIndex) index_.emplace(recording_);
  if (!index_) return all_below(recording_.ranges.size());
  std::vector<uint32_t> ids;
  for (const Move& move : moves) {
    if (move.from->nbytes == 0) continue;
    index_->places.for_each_in(move.from->begin(), move.from->end(),
                               [&](uint32_t id) { ids.push_back(id); });
  }
  return ids;
}

std::vector<uint32_t> Rebinding::commands_near(std::span<const uint32_t> ranges) const {
  if (!index_) return all_below(recording_.commands.size());
  std::vector<uint32_t> commands;
  for (const uint32_t id : ranges) {
    commands.insert(commands.end(), index_->users[id].begin(), index_->users[id].end());
  }
  return commands;
}

void Rebinding::apply(std::span<const Move> moves) {
  const Moves moved(moves, device_);
  const std::vector<uint32_t> ids = moved.moving(recording_.ranges, ranges_near(moves));
  std::vector<MovedArray> arrays;
  for (const uint32_t index : commands_near(ids)) {
    check_command(recording_, recording_.commands[index], moved, arrays);
  }
  for (const uint32_t id : ids) {
    Span& range = recording_.ranges[id];
    range = moved(range);
  }
  if (!index_) return;
  try {
    for (const uint32_t id : ids) {
      const Range& range = recording_.ranges[id];
      index_->places.erase(index_->keys[id]);
      index_->keys[id] = index_->places.insert(range.begin(), range.end(), id);
    }
  } catch (const std::bad_alloc&) {
    index_.reset();  // the moves are made, and the index is only a cache
  }
}

// For each range, whether it may have an overlap at `after` that it lacks at `before`. A cluster of
// overlapping ranges has no new overlap if all of its ranges have moved by the same distance.
std::vector<bool> Rebinding::newly_overlapping(std::span<const uint64_t> before,
                                               std::span<const uint64_t> after) const {
  const std::vector<Range>& ranges = recording_.ranges;
  std::vector<uint32_t> ids = all_below(ranges.size());
  std::erase_if(ids, [&](uint32_t id) { return ranges[id].nbytes == 0; });
  std::ranges::sort(ids, {}, [&](uint32_t id) { return after[id]; });
  const auto distance = [&](uint32_t id) { return after[id] - before[id]; };
  const auto end_of = [&](uint32_t id) { return after[id] + ranges[id].nbytes; };
  std::vector<bool> found(ranges.size());
  for (size_t first = 0, end = 0; first < ids.size(); first = end) {
    bool is_new = false;
    for (uint64_t reach = end_of(ids[first]); end < ids.size() && after[ids[end]] < reach; ++end) {
      reach = std::max(reach, end_of(ids[end]));
      is_new |= distance(ids[end]) != distance(ids[first]);
    }
    for (size_t at = first; at < end; ++at) found[ids[at]] = is_new;
  }
  return found;
}

bool Rebinding::keeps_hazards() const {
  const std::vector<uint64_t> now = begins();
  const auto none = [](const std::vector<bool>& found) {
    return std::find(found.begin(), found.end(), true) == found.end();
  };
  return none(newly_overlapping(old_begins_, now)) && none(newly_overlapping(now, old_begins_));
}

std::shared_ptr<const Recording> Rebinding::take_revised() {
  for (uint32_t index = 0; index < recording_.commands.size(); ++index) recording_.revise(index);
  return std::make_shared<const Recording>(std::move(recording_));
}

const Recording& Rebinding::finish() {
  if (!recording_.has_order_flags) return recording_;
  const std::vector<bool> overlapping = newly_overlapping(old_begins_, begins());
  for (Command& command : recording_.commands) {
    if (!(command.order & Command::kExplicit)) continue;
    for (const Binding binding : recording_.bindings_of(command)) {
      if (overlapping[binding.range]) command.order |= Command::kTracked;
    }
  }
  return recording_;
}

}  // namespace ferrule
