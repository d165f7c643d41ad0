#include "core/record/recorder.h"

#include <cstring>

#include "core/record/kept_recording.h"

namespace ferrule {
namespace {

using Kind = Command::Kind;

template <class Args>
auto words_of(const Args& args) {
  return std::bit_cast<std::array<Word, sizeof(Args) / sizeof(Word)>>(args);
}

Word low_bytes(Word word, uint64_t nbytes) { return word & ~Word{0} >> (64 - 8 * nbytes); }

// The entries of Recording::scalars or Recording::grids that belong to one command.
template <class ParamUse>
auto param_uses_of(const std::vector<ParamUse>& uses, uint32_t command) {
  return std::ranges::equal_range(uses, command, {}, &ParamUse::command);
}

}  // namespace

Recorder::Recorder(Workspace& workspace, Barriers mode, OpenRanges::List* open_ranges)
    : workspace_(workspace),
      open_ranges_(open_ranges),
      recording_(workspace.recordings->take()),
      mode_(mode),
      order_(mode) {}

void Recorder::set_mode(Barriers mode) {
  mode_ = mode;
  order_ = OrderFlags(mode);
}

void Recorder::annotate(std::shared_ptr<const std::string> label,
                        std::shared_ptr<const OpCall> op) {
  std::vector<Annotation>& all = recording_->annotations;
  annotation_ = {uint32_t(recording_->commands.size()), std::move(label), std::move(op)};
  // Drop the annotations that have no command, or whose commands were rolled back.
  while (!all.empty() && all.back().first >= annotation_.first) all.pop_back();
  const bool changes =
      all.empty() ? annotation_.label || annotation_.op
                  : all.back().label != annotation_.label || all.back().op != annotation_.op;
  if (changes) all.push_back(annotation_);
}

std::shared_ptr<const std::string> nest(const std::shared_ptr<const std::string>& outer,
                                        std::shared_ptr<const std::string> inner) {
  if (!outer || !inner) return outer ? outer : std::move(inner);
  return std::make_shared<const std::string>(*outer + "/" + *inner);
}

// Adding one command

[[gnu::noinline]] uint32_t Recorder::add_range(const Use& use) {
  std::vector<Range>& ranges = recording_->ranges;
  ranges.push_back({use.span()});
  index_.add_last(ranges);
  if (open_ranges_) open_ranges_->add(ranges.back());
  return uint32_t(ranges.size() - 1);
}

inline void Recorder::push(Command command, std::span<const Use> uses) {
  Recording& to = *recording_;
  if (taken_commands_ + to.commands.size() >= kMaxCommands) {
    fail(Errc::Dispatch, "a command buffer or tape holds at most ", kMaxCommands,
         " commands, and this is one more; commit it and go on in another");
  }
  command.first_binding = uint32_t(to.bindings.size());
  command.order = order_.next();
  for (const Use& use : uses) {
    const uint32_t found = index_.find(to.ranges, use);
    to.bindings.push_back({found == RangeIndex::kNone ? add_range(use) : found, use.writes});
  }
  to.commands.push_back(command);
  order_.clear_pending();
}

inline void Recorder::add(Kind kind, const Pipeline* pipeline, bool varies,
                          std::span<const Word> block, std::span<const Use> uses) {
  std::vector<Word>& words = varies ? recording_->values : recording_->words;
  const uint32_t first = uint32_t(words.size());
  words.insert(words.end(), block.begin(), block.end());
  push({pipeline, first, 0, 0, uint8_t(uses.size()), kind, varies, 0}, uses);
}

[[gnu::noinline]] void Recorder::add_names(const Expression& expression) {
  if (!expression) return;
  expression.for_each_name([&](const std::string& name) { recording_->names.add(name); });
}

// This hot path is inlined into one function, except for the rare steps that are marked noinline.
[[gnu::flatten]] void Recorder::dispatch(const Pipeline& pipeline,
                                         std::span<const Argument> arguments, const Grid& grid,
                                         std::span<const uint64_t> shared) {
  const Signature& signature = pipeline.signature;
  check_pipeline(pipeline, workspace_.device);
  // Marshalling comes between planning the Launch and copying it. That avoids a store-forwarding
  // stall: the Launch is written with narrow stores, and memcpy reads it with wide loads.
  const Launch launch = plan_launch(pipeline, workspace_.limits, grid, grid.extents);
  Marshalled call(pipeline, arguments, workspace_.arena);
  std::memcpy(call.block, &launch, sizeof launch);
  if (signature.dynamic_shared) {
    check_threadgroup_memory(pipeline, workspace_.limits, shared);
    std::copy_n(shared.begin(), signature.dynamic_shared, call.block + signature.shared_word);
  }

  const bool varies = call.has_params || grid.varies();
  const bool runs = grid.varies() || !launch.empty();
  const uint32_t index = uint32_t(recording_->commands.size());
  if (runs) {
    add(Kind::Dispatch, &pipeline, varies, {call.block, signature.words},
        {call.uses, call.use_count});
  }
  if (!varies) return;
  for (uint32_t slot = 0; slot < arguments.size(); ++slot) {
    if (arguments[slot].kind != Argument::Kind::Param) continue;
    add_names(*arguments[slot].param);
    if (runs) recording_->scalars.push_back({index, slot, *arguments[slot].param});
  }
  for (const Expression& extent : grid.params) add_names(extent);
  if (grid.varies()) recording_->grids.push_back({index, grid});
}

void Recorder::check_owner(const View& view, const char* role, bool writes) const {
  if (view.buffer->device != workspace_.device) {
    fail(Errc::Bind, role, " belongs to another device; copy it to this one first");
  }
  if (const char* reason = writes ? view.unwritable() : nullptr) {
    fail(Errc::Bind, role, " is ", reason, "; pass a tensor that may be written");
  }
}

Span Recorder::set_aside(const Span& source) {
  const Span aside{workspace_.pool->allocate(source.nbytes, Placement::Device), 0, source.nbytes};
  copy_bytes(source, aside);
  return aside;
}

void Recorder::copy_bytes(const Span& source, const Span& destination) {
  if (source.nbytes == 0 || source.begin() == destination.begin()) return;
  // A backend's copy never overlaps.
  if (source.overlaps(destination)) return copy_bytes(set_aside(source), destination);
  add(Kind::Copy, nullptr, false,
      words_of(CopyArgs{source.address(), destination.address(), source.nbytes}),
      std::array{Use::of(source, false), Use::of(destination, true)});
}

void Recorder::check_copy(const View& source, const View& destination) const {
  check_owner(source, "the copy's source", false);
  check_owner(destination, "the copy's destination", true);
  if (source.dtype && destination.dtype && source.dtype != destination.dtype) {
    fail(Errc::Bind, "a copy does not convert ", info(*source.dtype).name, " to ",
         info(*destination.dtype).name, "; use ops.cast, or view() to reinterpret the bytes");
  }
  if (source.element_bytes() != destination.element_bytes()) {
    fail(Errc::Bind, "the copy's source has ", source.element_bytes(),
         " bytes and its destination ", destination.element_bytes(),
         "; slice them to the same size");
  }
}

void Recorder::copy(const View& source, const View& destination) {
  check_copy(source, destination);
  atomically([&] { copy_bytes(source, destination); });
}

void Recorder::copy(const Pipeline& kernel, const View& source, const View& destination,
                    const Grid& grid) {
  atomically([&] {
    View read = source;
    if (source.shares_a_byte(destination)) static_cast<Span&>(read) = set_aside(source);
    dispatch(kernel, std::array{Argument::of(read), Argument::of(destination)}, grid, {});
  });
}

Word Recorder::check_fill(const View& destination, const Number& value) const {
  check_owner(destination, "the fill's destination", true);
  const DType dtype = destination.dtype.value_or(DType::U8);
  if (const std::optional<Word> bits = value.encode(dtype)) {
    return low_bytes(*bits, info(dtype).size);
  }
  fail(Errc::Bind, "the fill value ", value, " does not fit ", describe_range(dtype));
}

void Recorder::fill(const View& destination, const Number& value) {
  const Word bits = check_fill(destination, value);
  if (destination.nbytes == 0) return;
  // Halve the pattern while its two halves are equal.
  uint64_t width = info(destination.dtype.value_or(DType::U8)).size;
  while (width > 1 && low_bytes(bits, width / 2) == low_bytes(bits >> 4 * width, width / 2))
    width /= 2;
  add(Kind::Fill, nullptr, false,
      words_of(FillArgs{destination.address(), destination.nbytes, low_bytes(bits, width), width}),
      std::array{Use::of(destination, true)});
}

void Recorder::indirect(Submission range) {
  std::vector<Use> uses;
  for (const Range& used : range.batch->ranges) uses.push_back(Use::of(used, used.written));
  atomically([&] {
    const uint32_t place = uint32_t(recording_->indirect.size());
    recording_->indirect.push_back(std::move(range));
    order_.add_barrier_if_explicit();
    push({nullptr, place, 0, 0, 0, Kind::Indirect, false, 0}, uses);
    order_.add_barrier_if_explicit();
  });
}

// Copying commands from another recording

// A command's argument block and uses, copied to the stack so that they can be changed.
struct Recorder::CommandCopy {
  CommandCopy(const Recording& source, uint32_t index)
      : source(source), index(index), command(source.commands[index]) {
    word_count = std::ranges::copy(source.block(command), block).out - block;
    size_t count = 0;
    for (const auto [id, writes] : source.bindings_of(command)) {
      uses[count++] = Use::of(source.ranges[id], writes);
    }
    use_count = count;
  }

  const Span& range(size_t binding) const {
    return source.ranges[source.bindings[command.first_binding + binding].range];
  }

  const Recording& source;
  const uint32_t index;  // in `source.commands`
  const Command& command;
  size_t word_count, use_count;
  Word block[kMaxBlockWords];
  Use uses[kMaxSlots];
};

// A scalar that becomes a constant is written into the block. Any other scalar is registered as a
// Param use of the command that is about to be added.
[[gnu::always_inline]] inline void Recorder::substitute_scalars(CommandCopy& copy,
                                                                const Mapping& mapping) {
  const Pipeline& pipeline = *copy.command.pipeline;
  const uint32_t new_index = uint32_t(recording_->commands.size());
  for (const auto& [_, slot, old] : param_uses_of(copy.source.scalars, copy.index)) {
    const Expression value = mapping.apply(old);
    if (const Number* known = value.constant()) {
      const Parameter& parameter = pipeline.signature.parameters[slot];
      copy.block[parameter.word] = encode_scalar(pipeline, slot, *known, &old);
    } else {
      recording_->scalars.push_back({new_index, slot, value});
    }
  }
}

// If a Param reaches the grid, substitutes it and writes the new Launch into the block. A grid that
// still varies is registered as a Param use of the command that is about to be added.
[[gnu::always_inline]] inline Recorder::GridState Recorder::replan_grid(CommandCopy& copy,
                                                                        const Mapping& mapping) {
  const auto uses = param_uses_of(copy.source.grids, copy.index);
  if (uses.empty()) return GridState::Fixed;
  const Grid& old_grid = uses.front().grid;  // a command has only one
  Grid grid = old_grid;
  for (size_t axis = 0; axis < 3; ++axis) {
    if (const Expression& old = old_grid.params[axis]) grid.set(axis, mapping.apply(old), &old);
  }
  const Launch launch = plan_launch(*copy.command.pipeline, workspace_.limits, grid, grid.extents);
  std::memcpy(copy.block, &launch, sizeof launch);
  if (!grid.varies()) return launch.empty() ? GridState::Empty : GridState::Fixed;
  recording_->grids.push_back({uint32_t(recording_->commands.size()), grid});
  return GridState::Varies;
}

void Recorder::append_command(const Recording& source, uint32_t index, const Mapping& mapping) {
  const Command& command = source.commands[index];
  if (command.kind == Kind::Indirect) {
    const Batch& inner = *source.indirect[command.first_word].batch;
    return append_tracked(static_cast<const Recording&>(inner), mapping);
  }
  CommandCopy copy(source, index);
  Span aside;
  if (mapping.rebound) {
    // A copy is recorded afresh, since its source and destination may have come to overlap.
    if (command.kind == Kind::Copy) return copy_bytes(copy.range(0), copy.range(1));
    source.write_addresses(command, copy.block);
    const bool is_strided_copy = command.pipeline &&
                                 command.pipeline->signature.origin == Origin::Copy &&
                                 copy.use_count == 2;
    if (is_strided_copy && copy.range(0).shares_a_byte(copy.range(1))) {
      aside = set_aside(copy.range(0));
      copy.uses[0] = Use::of(aside, false);
      copy.block[command.pipeline->signature.parameters[0].word] = aside.address();
    }
  }
  bool varies = false;
  if (command.varies) {
    const size_t scalars_before = recording_->scalars.size();
    substitute_scalars(copy, mapping);
    const GridState grid = replan_grid(copy, mapping);
    if (grid == GridState::Empty) {
      recording_->scalars.resize(scalars_before);  // the dispatch is dropped, with its Param uses
      return;
    }
    varies = grid == GridState::Varies || recording_->scalars.size() > scalars_before;
  }
  add(command.kind, command.pipeline, varies, {copy.block, copy.word_count},
      {copy.uses, copy.use_count});
}

// Copies the commands of an indirect command buffer, and has the scheduler find the hazards between
// them even in an explicit scope. Their present barriers would not do, since a later rebind may
// make any two of the commands conflict.
void Recorder::append_tracked(const Recording& source, const Mapping& mapping) {
  for (uint32_t index = 0; index < source.commands.size(); ++index) {
    order_.track_next_if_explicit();
    append_command(source, index, mapping);
  }
  order_.untrack_next();
}

void Recorder::append_in_order(const Recording& source) {
  atomically([&] {
    for (const std::string& name : source.names) recording_->names.add(name);
    order_.add_barrier_if_explicit();
    append_tracked(source, {});
    order_.add_barrier_if_explicit();
  });
}

void Recorder::append(const Recording& source, const Mapping& mapping) {
  atomically([&] {
    for (const std::string& name : source.names) {
      if (mapping.param) {
        add_names(mapping.param(name));
      } else {
        recording_->names.add(name);
      }
    }
    const OrderFlags own = order_;
    uint32_t index = 0;
    const auto append_up_to = [&](size_t end) {
      for (; index < end; ++index) {
        order_.prepare_copy(source.commands[index].order, own);
        append_command(source, index, mapping);
      }
    };
    for (auto run = source.annotations.begin(); run != source.annotations.end(); ++run) {
      append_up_to(run->first);
      const size_t end =
          run + 1 == source.annotations.end() ? source.commands.size() : run[1].first;
      annotated(nest(label(), run->label), run->op, [&] { append_up_to(end); });
    }
    append_up_to(source.commands.size());
    order_.end_copying(own);
  });
}

// Undoing and finishing

Recorder::Mark Recorder::mark() const {
  const Recording& r = *recording_;
  return {r.commands.size(), r.words.size(),
          r.values.size(),   r.bindings.size(),
          r.ranges.size(),   r.indirect.size(),
          r.scalars.size(),  r.grids.size(),
          r.names.size(),    open_ranges_ ? open_ranges_->size() : 0};
}

void Recorder::roll_back(const Mark& mark) {
  Recording& r = *recording_;
  if (scheduler_.seen() > mark.commands) {
    // The scheduler cannot remove commands, so it starts again from the first.
    scheduler_ = {};
    r.levels = r.dispatches = 0;
    r.has_order_flags = r.prints = false;
  }
  r.commands.resize(mark.commands);
  r.words.resize(mark.words);
  r.values.resize(mark.values);
  r.bindings.resize(mark.bindings);
  r.indirect.resize(mark.indirect);
  r.scalars.resize(mark.scalars);
  r.grids.resize(mark.grids);
  r.names.truncate(mark.names);
  if (open_ranges_) open_ranges_->truncate(mark.open_ranges);
  for (; r.ranges.size() > mark.ranges; r.ranges.pop_back()) index_.remove_last(r.ranges);
  annotate(annotation_.label, annotation_.op);
}

uint32_t Recorder::barriers() {
  scheduler_.advance(*recording_);
  return recording_->barriers;
}

std::shared_ptr<const Recording> Recorder::take() {
  Recording& r = *recording_;
  scheduler_.finish(r, workspace_.shuffle_seed);
  for (const auto [id, writes] : r.bindings) r.ranges[id].written |= writes;
  taken_commands_ += r.commands.size();
  return std::move(recording_);
}

std::shared_ptr<const Recording> Recorder::take_to_keep() {
  fit_for_keeping(*recording_, *workspace_.pool);
  return take();
}

void Recorder::restart() {
  auto fresh = workspace_.recordings->take();
  discard();
  recording_ = std::move(fresh);
  annotate(annotation_.label, annotation_.op);
}

void Recorder::discard() {
  recording_.reset();
  index_ = {};
  scheduler_ = {};
}

std::shared_ptr<const Recording> flatten(Workspace& workspace,
                                         std::shared_ptr<const Recording> recording) {
  if (recording->indirect.empty()) return recording;
  Recorder recorder(workspace, Barriers::Auto);
  recorder.append(*recording, {});
  return recorder.take();
}

}  // namespace ferrule
